"""`sofia-fit --for-vw`: one sparse map, tuned for an online linear learner."""
