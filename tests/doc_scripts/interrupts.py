from tests.endpoint import calls

SCRIPT = [
    calls("pay", supplier="the printer", amount=480),
    "Paid 400, as finance allowed.",
    calls("book", hotel="Miramar"),
    "Booked.",
    calls("pay", supplier="the caterer", amount=900),
]
