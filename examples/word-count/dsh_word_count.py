"""A plugin that adds the `count_words` tool and the /words command, and has one option."""

from dsh_cli.api import Options


class Config(Options):
    min_letters: int = 1  # Shorter words are not counted. In cordis.yml, this option is `minLetters`.


def apply(ctx, config):
    def count_words(text: str) -> int:
        """Count the words in a text."""
        return sum(len(word) >= config.min_letters for word in text.split())

    async def report_word_count(agent, argument):
        """Count the words in this conversation."""
        word_count = sum(count_words(message.text) for message in agent.session.messages)
        return f"{word_count} words"

    ctx.add_tool(count_words, access="read")
    ctx.add_command("words", report_word_count, anytime=True)
