"""Takes the names of other work out of the sentences that version 0.1 stored.

It named holders without their namespaces, so nothing says which team may read those names. A sentence that is stored
now names no other work, and passes unchanged.
"""

import re

from dashboard.facts import OTHER_WORK

# Each pattern has the text before the names and the text after them.
FORMS = [
    re.compile(rf"({before})(?!{OTHER_WORK}).*({after})", re.DOTALL)
    for before, after in (
        (r"Clears when enough room is freed\. It is held by [\d,]+ placed cop(?:y|ies) of ", r"\. More nodes would.*"),
        (r"Its static port is taken: .*?, held by ", r"\."),
    )
]


def without_names(sentence: str) -> str:
    for form in FORMS:
        if found := form.fullmatch(sentence):
            return f"{found[1]}{OTHER_WORK}{found[2]}"
    return sentence
