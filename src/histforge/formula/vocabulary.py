"""The constants and functions of HS3 and ROOT that are not nodes of a tree themselves."""

from __future__ import annotations

import math

CONSTANTS = {
    "PI": math.pi,
    "EULER": math.e,
    "pi": math.pi,
    "e": math.e,
    "sqrt2": math.sqrt(2),
    "ln10": math.log(10),
    "loge": math.log10(math.e),
}
TRUTH_VALUES = {"TRUE": 1.0, "FALSE": 0.0, "true": 1.0, "false": 0.0}

# Functions are looked up in lower case: first with their namespace, then without it.
ALIASES = {
    "power": "pow",
    "fabs": "abs",
    "ln": "log",
    "fmin": "min",
    "fmax": "max",
    "ifelse": "where",
    "lngamma": "lgamma",
    "tmath::gamma": "tgamma",
    "copysign": "sign",
    "gaussian_pdf": "normal_pdf",
    "gaussian_cdf": "normal_cdf",
}
# By number of arguments, a formula in @0, @1...
DEFINITIONS: dict[str, dict[int, str]] = {
    "pi": {0: repr(math.pi)},
    "twopi": {0: "2 * pi()"},
    "piover2": {0: "pi() / 2"},
    "piover4": {0: "pi() / 4"},
    "invpi": {0: "1 / pi()"},
    "degtorad": {0: "pi() / 180"},
    "radtodeg": {0: "180 / pi()"},
    **{name: {0: repr(CONSTANTS[name])} for name in ("e", "sqrt2", "ln10", "loge")},
    "sq": {1: "@0^2"},
    "log2": {1: "log(@0) / log(2)"},
    "exp2": {1: "2^@0"},
    "hypot": {2: "sqrt(@0^2 + @1^2)"},
    "sign": {2: "@1 < 0 ? -abs(@0) : abs(@0)"},
    "cbrt": {1: "@0 < 0 ? -(-@0)^(1 / 3) : @0^(1 / 3)"},
    "trunc": {1: "@0 < 0 ? ceil(@0) : floor(@0)"},
    "round": {1: "trunc(@0 + sign(0.5, @0))"},
    "fmod": {2: "@0 - @1 * trunc(@0 / @1)"},
    "freq": {1: "erfc(-@0 / sqrt2()) / 2"},
    # A bare gaus(0) is a function with parameters of its own in ROOT, and stays unknown.
    "tmath::gaus": {
        1: "exp(-@0^2 / 2)",
        2: "TMath::Gaus(@0 - @1)",
        3: "TMath::Gaus((@0 - @1) / @2)",
        4: "TMath::Gaus(@0, @1, @2) / (@3 ? sqrt(twopi()) * @2 : 1)",
    },
    # ROOT::Math takes the width before the mean.
    "normal_pdf": {
        1: "normal_pdf(@0, 1, 0)",
        2: "normal_pdf(@0, @1, 0)",
        3: "TMath::Gaus(@0, @2, @1) / (sqrt(twopi()) * abs(@1))",
    },
    "normal_cdf": {1: "freq(@0)", 2: "freq(@0 / @1)", 3: "freq((@0 - @2) / @1)"},
}
