"""The model's side of docs/events.md."""

from tests.endpoint import Call, Says, calls

SCRIPT = [
    Says(["Let me ", "check the timetable."], [Call("departures", {"harbour": "Bergen"})]),
    Says(calls=[Call("final_answer", ['{"harbour": "Ber', 'gen", "leaves": "08:10", ', '"minutes": 240}'])]),
    calls("departures", harbour="Stavanger"),
    calls("final_answer", harbour="Stavanger", leaves="08:10", minutes=240),
]
