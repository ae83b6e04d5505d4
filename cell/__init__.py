"""The vocabulary: cell file, records and wire format, arm geometry, separation maths."""
