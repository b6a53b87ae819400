"""Built-in prose: a few paragraphs for the `text` task, and others to calibrate on.

The two sets share nothing, so a measure calibrated on one can be judged on the other. They were
written for this project, and the people and events in them are invented.
"""

from collections.abc import Sequence

from circuits.core.errors import InputError
from circuits.models.model import Model
from circuits.tasks.task import Task


def task_texts(model: Model) -> tuple[str, ...]:
    """The paragraphs of the `text` task, each short enough for the model."""
    own = model.own_text
    return _fitted(model, own[: len(own) // 2] if own else TASK)


def calibration_texts(model: Model) -> tuple[str, ...]:
    """Other paragraphs, about 1,600 tokens in all, each short enough for the model."""
    own = model.own_text
    return _fitted(model, own[len(own) // 2 :] if own else CALIBRATION)


def text(model: Model, seed: int, bos: bool, n_prompts: int) -> Task:
    """Nothing is drawn at random, so `seed` has no effect."""
    return prose_task(model, "text", task_texts(model)[:n_prompts], bos)


def prose_task(model: Model, name: str, texts: Sequence[str], bos: bool) -> Task:
    prompts = tuple(tuple(model.vocabulary.encode(paragraph, bos)) for paragraph in texts)
    return Task(name, prompts, start_token=bool(model.vocabulary.start(bos)))


def _fitted(model: Model, paragraphs: Sequence[str]) -> tuple[str, ...]:
    if model.vocabulary.tokenizer is None:
        raise InputError(
            f"{model.name} has no tokenizer, so it cannot read the built-in prose. Save a "
            "tokenizer in its folder, or give a JSON Lines file whose prompts are token ids."
        )
    return tuple(_cut(model, paragraph) for paragraph in paragraphs)


def _cut(model: Model, paragraph: str) -> str:
    """Drops words from the end until the paragraph fits the context, start token included."""
    while len(model.vocabulary.encode(paragraph)) > model.context:
        paragraph = paragraph.rpartition(" ")[0] or paragraph[:-1]
    return paragraph


TASK = (
    "The ferry left the harbour at six, before the fog had lifted. Marta stood at the rail with "
    "her brother and counted the buoys. When the last buoy slid past, her brother went below, and "
    "Marta stayed to watch the harbour disappear.",
    "A glacier moves because ice under pressure behaves like a very slow liquid. Snow falls on the "
    "upper slopes, packs into ice, and creeps downhill. If more ice melts at the bottom than snow "
    "falls at the top, the glacier retreats.",
    "The city council voted on Tuesday to close Bridge Street to cars for one year. Shop owners on "
    "Bridge Street said they feared losing customers, but Mayor Collins told the council that "
    "similar plans had increased trade in three other towns.",
    "Heat the oil in a wide pan and add the onions with a pinch of salt. When the onions are soft, "
    "stir in the rice, then add the stock a little at a time. The rice is ready when it is tender "
    "but still firm in the middle.",
    '"Did you lock the back door?" asked Owen. "I thought you locked it," said Priya, who was '
    "already half asleep. Owen sighed, found his slippers, and went downstairs. The back door was "
    "locked, but the cat was sitting outside it.",
    "A hash table stores each value under a key. To find a value, the program turns the key into a "
    "number and looks in the slot with that number. When two keys land in the same slot, the "
    "table must keep both and compare them.",
    "In 1842 the village had two mills, a chapel and about four hundred people. The railway "
    "arrived in 1867, and within twenty years the population had tripled. Both mills closed after "
    "the war, although the chapel is still in use today.",
    "Dear Ms. Okafor, thank you for your letter of 3 March. We are sorry that the table arrived "
    "with a broken leg. A new table will be sent on Friday, and the driver will collect the "
    "damaged one at no cost to you.",
)

CALIBRATION = (
    "Honey bees tell each other where to find food by dancing. A bee that has found flowers "
    "returns to the hive and runs in a straight line, shaking her body. The angle of the run gives "
    "the direction of the flowers, and the length of the run gives the distance. Other bees follow "
    "the dance in the dark and then fly out.",
    "Shares in Northfield Energy fell 12 percent on Monday after the company cut its forecast for "
    "the year. Chief executive Dana Whitlock blamed a mild winter and delays at two wind farms. "
    "Analysts said Northfield would probably have to sell assets, but Whitlock insisted that the "
    "dividend was safe and that no jobs would be lost.",
    "The old man kept his tools in a wooden chest under the window. Every evening he took them "
    "out, wiped each one with an oily rag, and put them back in the same order. His granddaughter "
    "once asked why he cleaned tools that he no longer used. He thought for a while and said that "
    "the tools did not know that.",
    "To reset the router, hold down the small button on the back for ten seconds. The lights will "
    "flash and then turn off. Wait two minutes, connect to the network named on the label, and "
    "open the settings page in your browser. You will be asked to choose a new password; write "
    "the password down and keep it somewhere safe.",
    "With five minutes left, Rovers were losing 2-1 and had only ten players on the field. Then "
    "Silva won the ball near the halfway line, passed to Brennan, and kept running. Brennan "
    "crossed, Silva headed it in, and the crowd went wild. The match ended 2-2, which keeps Rovers "
    "in third place.",
    "A prime number is a whole number greater than one that can be divided only by one and by "
    "itself. The first few are 2, 3, 5, 7, 11 and 13. There is no largest prime: multiply any "
    "list of primes together and add one, and the result has a prime factor that is not on the "
    "list.",
    "I bought these boots for a walking trip in Scotland and I really wanted to like them. They "
    "look great, and they were comfortable straight out of the box. Unfortunately they started "
    "leaking on the second day, and by the end of the week the left sole was coming off. Two "
    "stars, because the refund was quick.",
    "The tenant shall pay the rent on the first day of each month. If the rent is more than "
    "fourteen days late, the landlord may give written notice to end this agreement. The tenant "
    "shall not alter the property, keep animals in it, or let any part of it to another person "
    "without the written consent of the landlord.",
    '"You said it would take an hour," said Captain Reyes. "That was before I opened the engine," '
    'the mechanic replied. "Now I think it will take a week." Reyes looked at the sky, which was '
    'turning green in the west. "You have until dark," she said, and the mechanic picked up his '
    "wrench again.",
    "Most colds get better without treatment in seven to ten days. Rest, drink plenty of water, "
    "and stay at home if you have a fever. Antibiotics do not help, because colds are caused by "
    "viruses rather than bacteria. See a doctor if you find it hard to breathe, or if the fever "
    "lasts for more than three days.",
    "The road from the coast climbs through olive groves and then through pine forest, and after "
    "forty miles it reaches a plateau where almost nothing grows. There is one hotel, one petrol "
    "station and one restaurant, all owned by the same family. Visitors come for the night sky, "
    "which is among the darkest in Europe.",
    "When the king died without a son, his two nephews both claimed the throne. The elder had the "
    "support of the church and the northern lords, while the younger controlled the treasury and "
    "the fleet. After nine years of war, neither had won, and the crown passed to a cousin whom "
    "both had ignored.",
    "The function takes a list of file names and returns a dictionary that maps each name to its "
    "size in bytes. If a file does not exist, the function raises an error, unless the option "
    "skip_missing is set to True. In version 2.0 the function no longer follows symbolic links, so "
    "older scripts may need to be updated.",
    "Is it ever right to break a promise? Most people would say yes, if keeping the promise would "
    "do great harm. But if we may break a promise whenever that seems best, it is hard to see what "
    "a promise adds. Its whole point is to bind us at the moment when we would rather do "
    "something else.",
    "Rain will spread from the west overnight, turning to snow on high ground by dawn. Tomorrow "
    "will be cold and windy, with gusts of up to 50 miles per hour along the coast. Saturday "
    "should be dry and bright, with temperatures between 3 and 7 degrees, before more rain arrives "
    "late on Sunday.",
    "Elena Marsh recorded her first album in a borrowed kitchen with one microphone. It sold three "
    "hundred copies. Her second album, made ten years later with a full orchestra, sold three "
    "million. Marsh has often said that she prefers the first, because you can hear the "
    "refrigerator humming between the songs.",
    "Plant tomatoes outside only after the last frost, in the sunniest part of the garden. Dig a "
    "deep hole, bury the stem up to the lowest leaves, and water well. As the plants grow, tie "
    "them to canes and pinch out the side shoots. Feed them once a week from the time the first "
    "flowers appear.",
    "We tested whether sleep improves memory for new words. Sixty students learned forty words in "
    "the morning or in the evening, and were tested twelve hours later. Students who had slept "
    "recalled more words than students who had stayed awake (31 versus 26). The difference was "
    "still present, though smaller, after one week.",
    "hey, are you still coming tonight? we're meeting at Jo's place around 8 and then probably "
    "getting pizza. Don't worry if you're late, Jo says she'll leave the door open. Oh and can you "
    "bring my blue jacket? I think I left it in your car last weekend. Thanks!!",
    "When a central bank raises interest rates, borrowing becomes more expensive and saving "
    "becomes more attractive. Families spend less, firms delay new projects, and prices rise more "
    "slowly. The difficulty is that these effects take a year or more to appear, so the bank must "
    "act on forecasts that may well be wrong.",
    "A fox and a crow once agreed to share whatever they found. The crow found a cheese and "
    "divided it fairly. The next day the fox found a chicken, and explained that their agreement "
    "had only been about cheese. On the third day the crow saw the hunters coming, and remembered "
    "that it had only been about cheese.",
    "Jupiter is the largest planet in the solar system, with more than twice the mass of all the "
    "other planets combined. It is made mostly of hydrogen and helium and has no solid surface. "
    "Its four largest moons, Io, Europa, Ganymede and Callisto, can be seen from Earth with a "
    "small telescope.",
    "We are looking for an experienced nurse to join our team at Lakeside Clinic. You will work "
    "four days a week, including one Saturday each month. Applicants must have at least two years "
    "of experience and a valid driving licence. To apply, send a short letter and the names of two "
    "references by June 30.",
    "The painting shows a woman reading a letter beside an open window. Light falls on her face "
    "and hands, while the rest of the room is lost in shadow. We cannot see what the letter says, "
    "and her expression gives nothing away. X-rays have revealed that a man once stood behind her, "
    "but the artist painted him out.",
    "The bridge is held up by two steel cables, each nearly a metre thick. The cables pass over "
    "the towers and are fixed into solid rock at both ends. On a hot day the steel expands and the "
    "middle of the road sinks slightly; in winter it rises again. Engineers inspect every part "
    "once in five years.",
)
