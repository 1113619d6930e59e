"""The bibliography of the methods."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Reference:
    """One publication. `authors` are written as "Surname, Initials" and joined by "and"."""

    key: str
    method: str
    authors: str
    title: str
    year: int
    journal: str = ""
    volume: str = ""
    pages: str = ""
    doi: str = ""
    eprint: str = ""
    report: str = ""

    def __str__(self) -> str:
        authors = [author.partition(",")[0].strip("{}") for author in self.authors.split(" and ")]
        who = f"{authors[0]} et al." if len(authors) > 2 else " and ".join(authors)
        where = f"{self.journal or self.report} {self.volume} ({self.year}) {self.pages}"
        text = f'{who}, "{self.title}", {" ".join(where.split())}'
        return f"{text}, arXiv:{self.eprint}" if self.eprint else text

    def bibtex(self) -> str:
        """Return a BibTeX entry."""
        fields = {
            "author": self.authors,
            "title": f"{{{self.title}}}",
            "journal": self.journal,
            "volume": self.volume,
            "pages": self.pages,
            "year": str(self.year),
            "doi": self.doi,
            "eprint": self.eprint,
            "archivePrefix": self.eprint and "arXiv",
            "note": self.report,
        }
        lines = "".join(f"    {name} = {{{value}}},\n" for name, value in fields.items() if value)
        return f"@{'article' if self.journal else 'misc'}{{{self.key},\n{lines}}}\n"


# fmt: off
REFERENCES = {reference.key: reference for reference in (
    Reference(
        "Cranmer:2012sba", "HistFactory likelihood",
        "Cranmer, K. and Lewis, G. and Moneta, L. and Shibata, A. and Verkerke, W.",
        "HistFactory: A tool for creating statistical models for use with RooFit and RooStats",
        2012, report="CERN-OPEN-2012-016",
    ),
    Reference(
        "CMS:2024onh", "Combine's templates", "{CMS Collaboration}",
        "The CMS statistical analysis and combination tool: Combine",
        2024, "Comput. Softw. Big Sci.", "8", "19", "10.1007/s41781-024-00121-4", "2404.06614",
    ),
    Reference(
        "Barlow:1993dm", "Finite simulated samples", "Barlow, R. and Beeston, C.",
        "Fitting using finite Monte Carlo samples",
        1993, "Comput. Phys. Commun.", "77", "219", "10.1016/0010-4655(93)90005-W",
    ),
    Reference(
        "Conway:2011in", "One statistical parameter per bin", "Conway, J. S.",
        "Incorporating nuisance parameters in likelihoods for multisource spectra",
        2011, eprint="1103.0354",
    ),
    Reference(
        "CMS-NOTE-2017-001", "Simplified likelihood", "{CMS Collaboration}",
        "Simplified likelihood for the re-interpretation of public CMS results",
        2017, report="CMS-NOTE-2017-001",
    ),
    Reference(
        "Buckley:2018vdr", "Third moments",
        "Buckley, A. and Citron, M. and Fichet, S. and Kraml, S. and Waltenberger, W. "
        "and Wardle, N.",
        "The simplified likelihood framework",
        2019, "JHEP", "04", "064", "10.1007/JHEP04(2019)064", "1809.05548",
    ),
    Reference(
        "Barlow:2004wg", "Effective width", "Barlow, R.", "Asymmetric statistical errors",
        2004, eprint="physics/0406120",
    ),
    Reference(
        "Araz:2023bwx", "Spey's likelihoods", "Araz, J. Y.",
        "Spey: smooth inference for reinterpretation studies",
        2024, "SciPost Phys.", "16", "032", "10.21468/SciPostPhys.16.1.032", "2307.06996",
    ),
    Reference(
        "Junk:1999kv", "CLs", "Junk, T.",
        "Confidence level computation for combining searches with small statistics",
        1999, "Nucl. Instrum. Meth. A", "434", "435", "10.1016/S0168-9002(99)00498-2",
        "hep-ex/9902006",
    ),
    Reference(
        "Read:2002hq", "CLs", "Read, A. L.", "Presentation of search results: the CLs technique",
        2002, "J. Phys. G", "28", "2693", "10.1088/0954-3899/28/10/313",
    ),
    Reference(
        "Cowan:2010js", "Asymptotic formulae",
        "Cowan, G. and Cranmer, K. and Gross, E. and Vitells, O.",
        "Asymptotic formulae for likelihood-based tests of new physics",
        2011, "Eur. Phys. J. C", "71", "1554", "10.1140/epjc/s10052-011-1554-0", "1007.1727",
    ),
    Reference(
        "ATLAS:2011tau", "Toys at fitted nuisance parameters",
        "{ATLAS Collaboration} and {CMS Collaboration}",
        "Procedure for the LHC Higgs boson search combination in Summer 2011",
        2011, report="ATL-PHYS-PUB-2011-11, CMS-NOTE-2011-005",
    ),
    Reference(
        "Wilks:1938dza", "Likelihood-ratio intervals", "Wilks, S. S.",
        "The large-sample distribution of the likelihood ratio for testing composite hypotheses",
        1938, "Ann. Math. Statist.", "9", "60", "10.1214/aoms/1177732360",
    ),
    Reference(
        "Baker:1983tu", "Saturated goodness of fit", "Baker, S. and Cousins, R. D.",
        "Clarification of the use of chi-square and likelihood functions in fits to histograms",
        1984, "Nucl. Instrum. Meth.", "221", "437", "10.1016/0167-5087(84)90016-4",
    ),
    Reference(
        "Feldman:1997qc", "Unified intervals", "Feldman, G. J. and Cousins, R. D.",
        "Unified approach to the classical statistical analysis of small signals",
        1998, "Phys. Rev. D", "57", "3873", "10.1103/PhysRevD.57.3873", "physics/9711021",
    ),
    Reference(
        "Gross:2010qma", "Look-elsewhere effect", "Gross, E. and Vitells, O.",
        "Trial factors for the look elsewhere effect in high energy physics",
        2010, "Eur. Phys. J. C", "70", "525", "10.1140/epjc/s10052-010-1470-8", "1005.1891",
    ),
    Reference(
        "Neal:2011mrf", "Hamiltonian Monte Carlo", "Neal, R. M.", "MCMC using Hamiltonian dynamics",
        2011, eprint="1206.1901", report="Handbook of Markov Chain Monte Carlo",
    ),
    Reference(
        "Vehtari:2021", "R-hat and effective sample size",
        "Vehtari, A. and Gelman, A. and Simpson, D. and Carpenter, B. and Bürkner, P.-C.",
        "Rank-normalization, folding, and localization: an improved R-hat for assessing "
        "convergence of MCMC",
        2021, "Bayesian Anal.", "16", "667", "10.1214/20-BA1221", "1903.08008",
    ),
    Reference(
        "Kumar:2019", "ArviZ", "Kumar, R. and Carroll, C. and Hartikainen, A. and Martin, O.",
        "ArviZ a unified library for exploratory analysis of Bayesian models in Python",
        2019, "J. Open Source Softw.", "4", "1143", "10.21105/joss.01143",
    ),
    Reference(
        "Jeffreys:1946", "Jeffreys's prior", "Jeffreys, H.",
        "An invariant form for the prior probability in estimation problems",
        1946, "Proc. R. Soc. Lond. A", "186", "453", "10.1098/rspa.1946.0056",
    ),
    Reference(
        "Demortier:2010sn", "Reference prior", "Demortier, L. and Jain, S. and Prosper, H. B.",
        "Reference priors for high energy physics",
        2010, "Phys. Rev. D", "82", "034002", eprint="1002.1111",
    ),
)}
# fmt: on
