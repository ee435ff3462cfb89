from typing import Any

from django import forms

from dashboard.retention import rules
from dashboard.retention.models import DAY, LONGEST_KEEP, RetentionRule

UNITS = {"days": DAY, "hours": 3600, "minutes": 60, "seconds": 1}


class RetentionRuleForm(forms.ModelForm[RetentionRule]):
    amount = forms.FloatField(
        label="Keep failures for",
        min_value=0,
        initial=rules.DEFAULT_KEEP // DAY,
        help_text="Counted from when it failed, however long it had run.",
    )
    unit = forms.ChoiceField(choices=[(unit, unit) for unit in UNITS])

    class Meta:
        model = RetentionRule
        fields = ["source", "namespace", "job"]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.instance.pk:
            keep = self.instance.keep_failed_for
            unit = next(unit for unit, size in UNITS.items() if keep % size == 0)
            self.initial.update(amount=keep // UNITS[unit], unit=unit)

    def clean(self) -> None:
        super().clean()
        if self.instance.pk is None and rules.is_full():
            raise forms.ValidationError(rules.TOO_MANY_RULES)
        if {"amount", "unit"} <= self.cleaned_data.keys():
            keep = self.cleaned_data["amount"] * UNITS[self.cleaned_data["unit"]]
            if keep > LONGEST_KEEP:
                raise forms.ValidationError({"amount": f"The longest is {LONGEST_KEEP // DAY:,} days."})
            self.instance.keep_failed_for = round(keep)
