"""The words of the generated dialogs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Topic:
    name: str
    things: tuple[str, ...]
    requests: tuple[str, ...]
    advice: tuple[str, ...]


@dataclass(frozen=True)
class Trait:
    verb: str
    question: str
    values: tuple[str, ...]  # many, so that a guess is rarely right


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


RECALLS = ("Right, {}.", "Yes, {}, as I said.", "Good, so {}.", "Do remember that {}.")
CHANGES = ("Now let us talk about {}.", "I need help with {}.", "Next, a word about {}.")
STATEMENTS = ("I just learned that {}.", "My notes say that {}.", "It turns out that {}.", "Please note that {}.")
RECEIPTS = ("Noted: {}.", "I see, {}.", "Understood, {}.", "Good to know that {}.")

TRAITS = (
    Trait(
        "comes from",
        "Where does the {} come from?",
        _words("Lisbon Oslo Dublin Vienna Cairo Lima Toronto Madrid Prague Nairobi Seoul Athens Warsaw Boston Naples"),
    ),
    Trait(
        "is colored",
        "What color is the {}?",
        _words("purple orange yellow green pink gray crimson turquoise beige violet silver maroon brown teal"),
    ),
    Trait(
        "arrives in",
        "In which month does the {} arrive?",
        _words("January February March April June July August September October November December"),
    ),
    Trait(
        "has a sticker of a",
        "What is on the sticker of the {}?",
        _words("tiger whale rocket cactus dragon penguin banana castle spider camel parrot pirate turtle comet"),
    ),
)

TOPICS = (
    Topic(
        "my camping trip",
        _words("tent backpack stove compass canoe hammock lantern raincoat flask mattress paddle whistle"),
        ("How should I prepare for the hike?", "What matters most on the trail?", "Any tips for the campsite?"),
        (
            "Pack the heaviest gear close to your back.",
            "Check the forecast before you leave the valley.",
            "Camp on level ground, well above the river.",
            "Carry more water than you expect to drink.",
            "Start walking early to avoid the afternoon storms.",
            "Hang your food where animals cannot reach it.",
        ),
    ),
    Topic(
        "my new kitchen",
        _words("oven kettle blender fridge toaster skillet cupboard dishwasher teapot mixer saucepan freezer"),
        ("How can I make cooking easier?", "What would a good cook do next?", "How do I arrange the room?"),
        (
            "Keep the knives sharp and close to the board.",
            "Leave free counter space beside the sink.",
            "Store spices away from heat and daylight.",
            "Chop all the vegetables before you heat the oil.",
            "Good lighting makes every recipe easier to follow.",
            "Wash the dishes while the soup is simmering.",
        ),
    ),
    Topic(
        "our band's concert",
        _words("guitar piano trumpet amplifier microphone violin drum keyboard cello speaker banjo flute"),
        ("How should we plan the rehearsal?", "What makes a show go well?", "How do we get a better sound?"),
        (
            "Open with a song that everyone knows well.",
            "Tune again once the hall has warmed up.",
            "Practice the difficult passages at half speed.",
            "Keep the rhythm section quiet under the singer.",
            "Record each rehearsal and listen to it together.",
            "Tape the cables down so that nobody trips on stage.",
        ),
    ),
    Topic(
        "my vegetable garden",
        _words("wheelbarrow shovel greenhouse hose rake fence mower trellis bucket shed sprinkler ladder"),
        ("What should I do about the soil?", "How do I get a better harvest?", "Which job in the beds comes first?"),
        (
            "Water the roots in the morning, not the leaves.",
            "A layer of compost feeds the soil for months.",
            "Pull the weeds before they have gone to seed.",
            "Grow beans where the potatoes stood last year.",
            "Cover young seedlings when a frost is likely.",
            "Leave enough room between the rows to kneel.",
        ),
    ),
    Topic(
        "our office move",
        _words("printer desk router monitor scanner laptop projector cabinet chair whiteboard server sofa"),
        ("How do we keep the team working?", "What should the movers know?", "How can we avoid delays?"),
        (
            "Label every box with its floor and its room.",
            "Back up all files before anything is unplugged.",
            "Test the network a week ahead of the staff.",
            "Tell your customers the new address in good time.",
            "Book the freight elevator for the whole weekend.",
            "Shred old papers instead of carrying them along.",
        ),
    ),
)
