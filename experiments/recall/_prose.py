"""Two invented paragraphs, with questions. The text and the questions are model-written."""

# Each question is worded unlike its paragraph, and the answer follows it.
PROSE = {
    "The lighthouse on Kell Island was built in 1874 by an engineer named Ingrid, who had come from "
    "Norway. Its tower is made of granite, and its lamp burned paraffin until the war. The first "
    "keeper, Thomas, kept goats on the slope and wrote poems in the evenings. His daughter Clara "
    "studied medicine in Dublin, but came back to marry a fisherman. A storm destroyed the pier in "
    "1921. Today the building houses a museum, where visitors mostly come to watch seals.": [
        ("The year when the lighthouse was built is", "1874"),
        ("The name of the engineer was", "Ingrid"),
        ("Q: Where did Ingrid come from? A:", "Norway"),
        ("What is the tower made of? Of", "granite"),
        ("The fuel that the lamp burned was", "paraffin"),
        ("The first keeper was called", "Thomas"),
        ("The animals that Thomas kept were", "goats"),
        ("What did Thomas write? He wrote", "poems"),
        ("The subject that Clara studied was", "medicine"),
        ("The man whom Clara married was a", "fisherman"),
        ("What did the storm destroy? The", "pier"),
        ("What does the building house today? A", "museum"),
    ],
    "Marco runs a small bakery in Turin with his cousin Elena. He wakes at four and bakes bread, "
    "while Elena handles the accounts and drives the van. Their best customer, Victor, orders "
    "croissants for his hotel every Friday. Last winter the oven broke, and a neighbour called Ruth "
    "lent them money for a new one. Marco plays the trumpet and hates mushrooms. Elena collects "
    "stamps, and hopes to open a second shop in Lisbon.": [
        ("The business that Marco runs is a", "bakery"),
        ("The city of the bakery is", "Turin"),
        ("Who is the cousin of Marco? It is", "Elena"),
        ("What does Marco bake? He bakes", "bread"),
        ("The vehicle that Elena drives is the", "van"),
        ("Their best customer is named", "Victor"),
        ("Q: What does Victor order? A:", "croissants"),
        ("The thing that Ruth lent them was", "money"),
        ("Which instrument does Marco play? The", "trumpet"),
        ("The food that Marco hates is", "mushrooms"),
        ("Tell me what Elena collects:", "stamps"),
        ("Elena wants her second shop to be in", "Lisbon"),
    ],
}
