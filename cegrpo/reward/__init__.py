"""The reward: action checks, penalties, answer grading and the code sandbox. Private."""
