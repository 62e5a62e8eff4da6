"""Why records are dropped, and what to do about it."""

from collections.abc import Mapping

from tokenloom.schemas.errors import DataError

CAUSES = {
    "dropped/empty": "They hold no text. Check that text_field or columns names the right field.",
    "dropped/empty_answer": "Their answer is blank. Check that columns names the right field.",
    "dropped/empty_question": "Nothing is asked in them. For plain text, use pretrain or chat_template=False.",
    "dropped/equal_sides": 'Their sides are the same, or overlong="truncate" left them so, and teach no preference.',
    "dropped/filter": "Your filter is false for them.",
    "dropped/marked_bad": 'A false "label" or "kto_tag", or a "weight" of 0, marks them as not to be learnt.'
    " graphs.kto learns from a verdict.",
    "dropped/no_target": (
        "No token of theirs has loss: they have no answer, it lies past seq_len, or train_on leaves it out. "
        "`tokenloom validate` says more. For prompts without answers, use graphs.prompts."
    ),
    "dropped/other_split": (
        'Their field "split", or the name of their file, says that they are of another split. dataset_split chooses.'
    ),
    "dropped/shorter_than_window": 'They are shorter than one window. Lower the sizes, or pass windows="concat".',
    "dropped/too_long": 'They are longer than seq_len. Raise it or, except for prompts, pass overlong="truncate".',
    "dropped/too_long_clip": "They have a clip that is longer than the processor takes, and none is cut. Split those.",
    "dropped/too_short": "They are shorter than min_length. Lower it.",
    "dropped/last_step_rows": "They do not fill a step of all ranks. Lower batch_size, or pass drop_last=False.",
}
_SKIPPED = 'They are bad records. Pass on_error="raise" to see the first.'
_NO_WHOLE_ROW = "It has too few tokens for one row. Lower seq_len."


def no_rows(what: str, counts: Mapping[str, int]) -> DataError:
    losses = {name: amount for name, amount in sorted(counts.items()) if "/" in name}
    if not losses:
        remedy = "Check the files, `holdout` and `repeats`, and any step of your own that drops rows."
        return DataError(f"{what} holds no records", remedy, kind="no_rows")
    whole = {name: amount for name, amount in losses.items() if name.startswith(("dropped/", "skipped/"))}
    if whole:
        most = max(whole, key=whole.__getitem__)
        cause = f"Most are {most}. {CAUSES.get(most, _SKIPPED if most.startswith('skipped/') else '')}".rstrip()
    else:
        cause = _NO_WHOLE_ROW if "cut/tail_tokens" in losses else "Change the option behind that reason."
    listed = ", ".join(f"{name}: {amount:,}" for name, amount in losses.items())
    return DataError(f"{what} gives no rows ({listed})", cause, kind="no_rows")
