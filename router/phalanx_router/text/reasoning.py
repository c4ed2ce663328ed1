"""The reasoning parser: separates a model's opening <think> section from its answer, as the text streams."""

from phalanx_router.text.detokenizer import possible_start

_OPEN, _CLOSE = MARKERS = ("<think>", "</think>")


class ReasoningSplitter:
    """White space around the reasoning is dropped. The result does not depend on how the text is cut into pieces."""

    def __init__(self, end_of_prompt: str) -> None:
        # Some templates open the section themselves.
        self._state = "thinking" if end_of_prompt.rstrip().endswith(_OPEN) else "undecided"
        self._held = ""
        self._at_start = True  # of the reasoning, or of the answer after it

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """Returns the reasoning and the answer that have become final."""
        text, self._held = self._held + text, ""
        if self._state == "undecided":
            if text.lstrip().startswith(_OPEN):
                self._state, text = "thinking", text.lstrip().removeprefix(_OPEN)
            elif _OPEN.startswith(text.lstrip()) and not last:
                self._held = text
                return "", ""
            else:
                self._state, self._at_start = "answering", False
        if self._state == "answering":
            return "", self._trim_start(text)

        thought, closed, answer = self._trim_start(text).partition(_CLOSE)
        if closed:
            self._state, self._at_start = "answering", True
            return thought.rstrip(), self._trim_start(answer)
        final = (thought if last else thought[: possible_start(thought, [_CLOSE])]).rstrip()
        self._held = thought[len(final) :]
        return final, ""

    def _trim_start(self, text: str) -> str:
        if self._at_start:
            text = text.lstrip()
            self._at_start = not text
        return text
