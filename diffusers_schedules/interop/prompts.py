"""Varied prompts for users who give none. A sampler that is fitted to a few prompts gains less on any other."""

SUBJECTS = (
    *("an old fisherman's face", "a red fox", "a mountain lake", "a woman reading"),
    *("a crowded street market", "a bowl of fruit", "a sports car", "a lighthouse"),
    *("a cathedral's interior", "two children running", "a dragon", "a sleeping cat"),
    *("a glass of water", "a city skyline", "a field of sunflowers", "a steam train"),
    *("a young man in a suit", "a shop sign that says OPEN", "a coral reef", "a kitchen"),
    *("an astronaut", "a hummingbird", "sand dunes", "a slice of chocolate cake"),
    *("a knight in armour", "a pocket watch", "a pine forest", "a spaceship"),
    *("a smiling girl with freckles", "a sailing ship", "a spiral staircase", "a herd of elephants"),
    *("a robot", "a waterfall", "a pair of shoes", "a violinist on stage"),
    *("a wooden cabin", "a beetle on a leaf", "a spiral galaxy", "a stone bridge"),
    *("a ballet dancer", "a library", "a black horse", "a vase of roses"),
    *("a bicycle", "a family at dinner", "a ruined castle", "a geometric pattern"),
)
LIGHTS = (
    *("at sunset", "at night", "in bright daylight", "on a white background", "in fog", "under neon lights"),
    *("in soft studio light", "in the rain", "by candlelight", "in winter", "against a dark background"),
)
STYLES = (
    *("photograph", "oil painting", "close-up photograph, shallow focus", "anime illustration", "film still"),
    *("pencil sketch", "detailed digital art", "wide-angle photograph", "watercolour", "3D render"),
    *("black and white photograph", "flat vector art", "candid snapshot"),
)
# The three lengths share no factor, so no two are alike. Every fourth is held out, and so is its subject.
PROMPTS = tuple(
    f"{SUBJECTS[index % len(SUBJECTS)]} {LIGHTS[index % len(LIGHTS)]}, {STYLES[index % len(STYLES)]}"
    for index in range(4 * len(SUBJECTS))
)
NEVER_FITTED = PROMPTS[3::4]
