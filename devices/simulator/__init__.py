"""A seeded work cell: a MuJoCo arm, a person and a co-carried table."""
