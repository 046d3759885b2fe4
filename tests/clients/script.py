"""What the scripted model is asked, and what it says."""

import json

ASK, THOUGHT, RESULT, ANSWER = "Weather in Köln?", "I should look.", "sunny, 21 C", "It is sunny."
ASK_TYPED, ASK_HANDOFF, ASK_FINAL = "Forecast for Paris?", "Refund, please.", "Forecast for Bern?"
RESULTS = {"Köln": RESULT, "Paris": "rain, 9 C", "Bern": "snow, -2 C"}
TYPED = {"sky": "rain", "degrees": 9}
GREETING, REFUNDED = "Hello there.", "Refund sent."
QUERY, DOCUMENTS = "Where do cats sleep?", ["Prices rose in May.", "On the sofa.", "猫 like the sun."]


def call(name, **arguments):
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


REPLIES = {
    ASK: f"<think>\n{THOUGHT}\n</think>\n\n{call('weather', city='Köln')}",
    RESULT: ANSWER,
    ASK_TYPED: call("weather", city="Paris"),
    RESULTS["Paris"]: json.dumps(TYPED),
    ASK_FINAL: call("weather", city="Bern"),
    # pydantic-ai takes a typed answer as the arguments of this tool.
    RESULTS["Bern"]: call("final_result", **TYPED),
    ASK_HANDOFF: call("transfer_to_billing"),
    '{"assistant": "billing"}': REFUNDED,
    "": GREETING,
}


def weather(city: str) -> str:
    """The weather in a city."""
    return RESULTS[city]
