# An example of a three-item grimace scale for pigs. It is not validated: copy this file, and use
# the items and wording of your own protocol.
items:
  ears:
    description: How far the ears are drawn back
    levels: [Forward and relaxed, Partly drawn back, Held flat against the head]
  cheeks:
    description: Tension in the cheeks, and bulging of the nose
    levels: [Smooth, Slightly tense, Clearly tense and bulging]
  eyes:
    description: Tightening around the eyes
    levels: [Open, Narrowed or squeezed shut]
