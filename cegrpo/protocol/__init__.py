"""The Code-CoT protocol: traces, their events and the prompt that asks for them. Private."""
