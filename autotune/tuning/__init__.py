"""`tune`: the stages of a job, its journal, and the choice of a winner."""
