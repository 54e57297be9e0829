from tests.endpoint import calls

SCRIPT = [
    "Noted.",
    "Mint and ferns.",
    calls("order_seeds", plant="mint"),
    "Nothing was ordered.",
    "In April.",
    "In March.",
    calls("order_seeds", plant="sorrel"),
    "It is on its way.",
]
