from tests.endpoint import calls

SCRIPT = [
    calls("final_answer", guest="Ines Duarte", nights=3),
    calls("read_menu"),
    calls("final_answer", dishes=3, cheapest="Flan"),
    'Here:\n```json\n{"value": [{"guest": "Rui Melo", "nights": 2}, {"guest": "Ana Reis", "nights": 1}]}\n```',
    '{"value": [{"guest": "Tom Vale", "nights": "a while"}]}',
]
