"""The prompts for a run that names none: reasoning, code, chat and editing, in rotation."""

PROMPTS = (
    "A bakery sells rolls at 40 cents each, or a bag of six for 2 dollars. What is the least that "
    "20 rolls can cost? Reason step by step.",
    "Write a Python function that groups a list of words by their first letter, with a docstring.",
    "Explain to a ten-year-old why the Moon seems to change its shape.",
    "Summarize this notice: The harbour bridge will close to cars for three weeks in May, while "
    "engineers replace its cables. Buses will run every ten minutes by the northern tunnel. People "
    "on foot or on bicycles can still cross, except on the two Sundays when cranes are at work.",
    "A tank holds 900 litres. One pipe fills it at 25 litres a minute, while a leak drains 7. How "
    "long does it take to fill? Show your working.",
    "Write a SQL query that lists each customer's total spending last year, and explain it.",
    "Plan a quiet weekend for someone who has had a hard week and has little money to spend.",
    "Rewrite this more formally: hi all, the release is going to slip to next Tuesday because two "
    "of the migration tests keep failing and nobody knows why yet. Please don't merge anything big "
    "until then, and tell me if you can help look.",
)
