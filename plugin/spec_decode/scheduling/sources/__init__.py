"""Text that is likely to come next: a prediction, what a grammar forces, and repeats.

Sources live in the scheduler, which has each request's text and grammar. So they need no device,
and serve every drafter alike. The worker lays their tokens over the drafter's.
"""
