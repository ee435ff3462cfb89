from dashboard.explain.others import name_others
from dashboard.facts import OtherWork, Reason, Room, WorkKey

OTHERS = [
    OtherWork("payments", "ledger", 6, Room(memory=1200), "batch", Reason.TEMPLATE),
    OtherWork("search", "index", 1, Room(memory=500), "service"),
    OtherWork("shop", "web", 2, Room(memory=200), "service"),
    OtherWork("", "", 3, Room(memory=48)),
]


def read(*granted):
    return name_others("It is held by other work.", OTHERS, WorkKey("shop", "web", "g"), granted.__contains__)


def test_a_reader_with_every_grant_reads_names_kinds_and_sizes():
    assert read("payments", "search", "shop") == (
        "It is held by ledger in payments (6 batch copies, 1,200 MB, stuck: a template lacks a value), "
        "index in search (service, 500 MB), web itself (2 service copies, 200 MB) and others (48 MB)."
    )


def test_a_reader_without_the_grant_reads_only_a_total():
    assert read("shop") == (
        "It is held by web itself (2 service copies, 200 MB), another team's work (1,700 MB) and others (48 MB)."
    )
