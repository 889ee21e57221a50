"""Tool calls, reasoning and long chats, whose next answer the model writes for its calibration."""

from typing import Any

from ..text.chat.conversations import THINKING_ON, assistant, system, user
from ..text.chat.render import Chat, Message


def _tool(name: str, description: str, **parameters: tuple[str, str]) -> dict[str, Any]:
    properties = {key: {"type": kind, "description": words} for key, (kind, words) in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def _call_and_result(name: str, arguments: dict[str, Any], result: str) -> list[Message]:
    # Some templates insist on ids of nine letters and digits.
    call = {"id": "k7Qm2xB9d", "type": "function", "function": {"name": name, "arguments": arguments}}
    answer = {"role": "tool", "content": result, "name": name, "tool_call_id": call["id"]}
    return [assistant("", tool_calls=[call]), answer]


ORDERS = _tool("find_orders", "List a customer's recent orders.", email=("string", "The customer's address."))
SHELL = _tool("run_command", "Run a shell command in the project.", command=("string", "The command line."))
CALENDAR = _tool(
    "add_event",
    "Put an event in the calendar.",
    title=("string", "What happens."),
    start=("string", "The date and time, in ISO 8601."),
    minutes=("integer", "How long it lasts."),
)

WITH_TOOLS = (
    Chat(
        [
            user("My kettle has not come. I ordered it as r.okafor@example.org."),
            *_call_and_result(
                "find_orders",
                {"email": "r.okafor@example.org"},
                '[{"id": 58213, "item": "Kettle, 1.7 l", "status": "held at depot", "since": "2024-11-04"}]',
            ),
        ],
        [ORDERS],
    ),
    Chat([user("Book the dentist for 9 March 2026 at half past two. It takes 45 minutes.")], [CALENDAR]),
    Chat(
        [
            user("The tests fail since yesterday. Find out why."),
            *_call_and_result(
                "run_command",
                {"command": "pytest -x -q"},
                "FAILED test_cart.py::test_total - assert 19.990000000000002 == 19.99\n1 failed, 41 passed",
            ),
        ],
        [SHELL],
    ),
)

REASONING = tuple(
    Chat([user(question)], variables=THINKING_ON)
    for question in (
        "One pipe fills a tank in 6 hours, and another empties it in 9. How long with both open?",
        "Write a function that finds the longest run of rising numbers in a list, and say why it is right.",
        "Three boxes hold apples, pears or both, and every label is wrong. How few fruits must I draw?",
    )
)

LONG_CHATS = (
    Chat(
        [
            system("You help people plan their trips. Be brief, and ask when something is unclear."),
            user("We have five days in October, two children and no car. Where could we go from Vienna?"),
            assistant(
                "By train you can reach Salzburg, Budapest or Graz in under three hours. How old are they?"
            ),
            user("Six and eleven. The older one likes caves, and the younger gets tired quickly."),
            assistant(
                "Then take Graz. The Lurgrotte is close by, and a funicular saves you the climb up the hill."
            ),
            user("Good. Make a plan for each day, and keep the third one free, as it may rain."),
        ]
    ),
    Chat(
        [
            user("This takes a minute:\n\n```sql\nSELECT * FROM visits WHERE DATE(at) = '2025-05-01';\n```"),
            assistant(
                "`DATE(at)` hides the column from its index. Compare with a range instead:\n\n```sql\n"
                "SELECT * FROM visits WHERE at >= '2025-05-01' AND at < '2025-05-02';\n```"
            ),
            user("Now it takes two seconds. I also need the ten pages with the most visitors on that day."),
            assistant("Should a visitor who comes back count once, or each time?"),
            user("Once. And show me how to call it from Python, with the day as a parameter."),
        ]
    ),
    Chat(
        [
            user("Peux-tu corriger ce message ? « Je vous écrit pour annuler le rendez-vous de mardi. »"),
            assistant("« Je vous écris pour annuler le rendez-vous de mardi. » Avec « je », il faut un s."),
            user("Merci. Now put it into English, a little more warmly."),
            assistant("I am sorry to say that I have to cancel our appointment on Tuesday."),
            user("Turn that into a whole letter that offers two other dates."),
        ]
    ),
)

# One of each kind comes first, for a calibration that has room for only a few.
CONVERSATIONS = tuple(chat for kinds in zip(WITH_TOOLS, REASONING, LONG_CHATS, strict=True) for chat in kinds)
