"""Makes the server match a file, in one transaction. A dry run does the same and then rolls it back."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.core.exceptions import NON_FIELD_ERRORS
from django.core.exceptions import ValidationError as ModelValidationError
from django.db.transaction import set_rollback
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.settings import api_settings

from api.common.authentication import viewer_of
from api.configuration import matching
from api.configuration.document import Document, InvalidConfiguration, Mistake, Path
from api.configuration.matching import FileEntry
from api.configuration.secrets import SecretFiller
from api.configuration.sections import (
    FieldRule,
    Fields,
    RetentionSection,
    Section,
    SourceSection,
    TeamSection,
    no_such_field,
    references,
)
from api.configuration.stored import StoredConfiguration, StoredEntry, as_text, each, is_empty, tidy
from dashboard.access import history
from dashboard.ledger.editing import configuration_lock
from dashboard.ledger.transactions import write_transaction
from dashboard.retention import preview
from dashboard.wording import clipped, counted, listed

MOST_MISTAKES = 50
NOT_TEXT = serializers.CharField.default_error_messages["invalid"]


class AppliedChange(NamedTuple):
    action: str
    section: str
    name: str
    details: list[str]


@dataclass
class ApplyReport:
    changes: list[AppliedChange] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    expiring_failures: int = 0


def apply(
    request: Request, document: Document, variables: Mapping[str, str], *, dry_run: bool, prune: bool
) -> ApplyReport:
    with configuration_lock():
        applier = Applier(request, document, variables, prune)
        rules_before = RetentionSection(request).load()
        applier.run()
        if not dry_run:
            applier.log.save()
        rules_after = RetentionSection(request).load()
        set_rollback(dry_run)
    for section in () if dry_run else applier.stored.sections:
        section.after_commit()
    report = applier.report
    # Counting failures can be slow, so it is done after the lock has been released.
    if any(change.section == RetentionSection.key for change in report.changes):
        loss = preview.loss_between(rules_before, rules_after)
        report.expiring_failures = loss.failures
        report.notes.append(f"Under these retention rules, the next sweep deletes {loss} that the earlier rules kept.")
    return report


class Applier:
    def __init__(self, request: Request, document: Document, variables: Mapping[str, str], prune: bool) -> None:
        self.request, self.document, self.variables, self.prune = request, document, variables, prune
        self.stored = StoredConfiguration(request)
        self.report, self.log = ApplyReport(), history.ApplyLog(request.user, viewer_of(request).name)
        self.mistakes: list[Mistake] = []
        self.unset: set[str] = set()
        self.failed: set[tuple[str, str]] = set()
        # These are the names that an entry may refer to, by section.
        self.ids = {key: {name: pk for pk, name in names.items()} for key, names in self.stored.names.items()}

    def run(self) -> None:
        in_file = matching.entries_of(self.document, [section.key for section in self.stored.sections])
        last: list[tuple[Section, StoredEntry]] = []
        for section in self.stored.sections:
            entries, stored = in_file.get(section.key), self.stored.entries[section.key]
            if entries is None:
                if self.prune and stored:
                    self.report.notes.append(f"The file has no section {section.key}, so that is not pruned.")
                continue
            for surplus in self.to_remove(section, matching.pair(section, entries, stored)):
                self.ids[section.key].pop(surplus.name, None)
                # Its deletion would take along the rules or webhooks that the file moves to another source or team.
                if isinstance(section, SourceSection | TeamSection):
                    last.append((section, surplus))
                else:
                    self.remove(section, surplus)
            self.write_all(section, entries)
        if self.mistakes:
            raise InvalidConfiguration(*self.mistakes)
        for section in self.stored.sections:
            section.finish()
        for section, surplus in last:
            self.remove(section, surplus)
        if self.unset:
            self.report.notes.append(
                f"Stored secrets are kept for these unset variables: {listed(sorted(self.unset), 20)}."
            )

    def to_remove(self, section: Section, surplus: list[StoredEntry]) -> Iterator[StoredEntry]:
        if not self.prune:
            labels = [section.label(entry.instance) for entry in surplus if not section.reason_to_keep(entry.instance)]
            if labels:
                kept = f"{counted(len(labels), section.noun)} that the file lacks"
                self.report.notes.append(f"--prune would remove {kept}: {listed([repr(x) for x in labels], 10)}.")
            return
        for entry in surplus:
            if reason := section.reason_to_keep(entry.instance):
                self.report.notes.append(f"The {section.noun} {entry.name} is not pruned, because {reason}.")
            else:
                yield entry

    def remove(self, section: Section, entry: StoredEntry) -> None:
        self.record("remove", section, entry.instance, [section.removed_with] if section.removed_with else [])
        section.remove(entry.instance)

    def record(self, action: str, section: Section, instance: Any, details: list[str]) -> None:
        self.report.changes.append(AppliedChange(action, section.key, section.label(instance), details))
        self.log.add(instance, action, details)

    def write_all(self, section: Section, entries: list[FileEntry]) -> None:
        first_lines: dict[Any, int] = {}
        for entry in entries:
            if len(self.mistakes) >= MOST_MISTAKES:
                return
            identity, line = section.identity(entry.fields), self.document.lines[entry.path]
            try:
                if section.named and identity in first_lines and any(identity):
                    message = f"The {section.noun} on line {first_lines[identity]} has the same name."
                    raise serializers.ValidationError({"name": message})
                first_lines.setdefault(identity, line)
                self.write(section, entry)
                continue
            except InvalidConfiguration as error:
                self.mistakes += error.mistakes
            except (serializers.ValidationError, ModelValidationError) as error:
                self.mistakes += self.mistakes_in(serializers.as_serializer_error(error), entry.path)
            if section.named:
                self.failed.add((section.key, identity[0]))

    def mistakes_in(self, errors: Any, path: Path) -> Iterator[Mistake]:
        if isinstance(errors, str):
            # YAML reads a bare {group} as a mapping.
            advice = " Text that begins with { or [ needs quotes." if errors == NOT_TEXT else ""
            yield self.document.mistake(path, errors + advice)
            return
        for key, inner in errors.items() if isinstance(errors, Mapping) else enumerate(errors):
            general = key in (api_settings.NON_FIELD_ERRORS_KEY, NON_FIELD_ERRORS)
            own_message = isinstance(errors, list) and isinstance(inner, str)
            yield from self.mistakes_in(inner, path if general or own_message else (*path, key))

    def write(self, section: Section, entry: FileEntry) -> None:
        instance, before = (entry.stored.instance, entry.stored.fields) if entry.stored else (None, {})
        rules = section.rules(instance, entry.fields)
        if unknown := [name for name in entry.fields if name not in rules]:
            raise serializers.ValidationError({name: no_such_field(rules) for name in unknown[:10]})
        self.respell(entry, rules)
        filler = SecretFiller(self.document, self.variables)
        wanted = self.complete(section, entry, rules, filler)
        self.unset |= filler.unset
        if not self.references_resolve(entry, rules) or as_text(tidy(wanted)) == as_text(tidy(before)):
            return
        for name, rule in rules.items():
            if rule.refers_to and name in wanted:
                wanted[name] = each(wanted[name], lambda target: self.ids[rule.refers_to][str(target).strip()])  # noqa: B023
        with write_transaction():
            saved = section.save(instance, wanted)
            after = self.stored.describe(section, saved)
            # Otherwise whoever may edit the file could have a stored secret sent to a server of their own.
            if filler.kept and after.get(section.destination) != before.get(section.destination):
                message = f"Give this secret again, because the {section.destination} changes."
                raise InvalidConfiguration(*(self.document.mistake(path, message) for path in filler.kept))
            details = list(field_changes(rules, tidy(before), tidy(after), added=instance is None))
            # The entry may only have spelt a value in another way, as 300.0 or `yes`.
            set_rollback(not details)
        if details:
            self.record("change" if instance else "add", section, saved, details)
        if section.named:
            self.ids[section.key][saved.name], self.stored.names[section.key][saved.pk] = saved.pk, saved.name
        if instance is None and section.generated and section.generated not in entry.fields:
            self.report.notes.append(
                f"The {section.noun} {saved} gets a random signing secret. To know it, rotate it or give `secret`."
            )

    def respell(self, entry: FileEntry, rules: Mapping[str, FieldRule]) -> None:
        """Spells an entry's names as they are stored, in its own object or in those that it refers to."""
        own = entry.stored.fields | {"name": entry.stored.name} if entry.stored else {}
        targets = {path[0]: self.stored.names[key] for path, key, _ in references(rules, entry.fields)}
        entry.fields = {
            name: matching.spelt_as(value, [own.get(name), targets.get(name)]) for name, value in entry.fields.items()
        }

    def complete(
        self, section: Section, entry: FileEntry, rules: Mapping[str, FieldRule], filler: SecretFiller
    ) -> Fields:
        """Returns all of an entry's fields, with defaults for those that it leaves out, and with its secrets."""
        wanted = {name: rule.default for name, rule in rules.items() if rule.default is not serializers.empty}
        for name, value in entry.fields.items():
            items = value if isinstance(value, list) else ()
            completed = [rules[name].item_defaults | item if isinstance(item, dict) else item for item in items]
            wanted[name] = completed or value
        for name in (name for name, rule in rules.items() if rule.secret):
            path, stored = (*entry.path, name), entry.stored.fields[name] if entry.stored else None
            if name in entry.fields:
                wanted[name] = filler.fill(entry.fields[name], stored, path, name == section.literal_secret)
            elif not is_empty(stored) and (name == section.generated or not self.prune):
                wanted[name] = stored
                filler.kept.append(path)
        # A signing secret is never sent, so it may stay when the address changes.
        filler.kept = [path for path in filler.kept if path[len(entry.path)] != section.generated]
        return wanted

    def references_resolve(self, entry: FileEntry, rules: Mapping[str, FieldRule]) -> bool:
        """Returns False if the entry refers to one that has a mistake, which is then the only one reported."""
        for path, key, name in references(rules, entry.fields):
            if (key, name) in self.failed:
                return False
            if name not in self.ids[key]:
                pruned = name in self.stored.names[key].values()
                message = (
                    f"--prune would remove {name}. Add it to {key}." if pruned else f"{key} has none named {name}."
                )
                raise InvalidConfiguration(self.document.mistake((*entry.path, *path), message))
        return True


def field_changes(rules: Mapping[str, FieldRule], before: Fields, after: Fields, added: bool) -> Iterator[str]:
    for name, rule in rules.items():
        old, new = before.get(name), after.get(name)
        if old == new:
            continue
        if rule.secret:
            yield f"{name}: {'removed' if new is None else 'set' if old is None else 'replaced'} (secret)"
        elif added:
            yield f"{name}: {shown(new)}"
        elif isinstance(old, list) and isinstance(new, list) and (items := item_changes(old, new)):
            yield from (f"{name}: {item}" for item in items)
        else:
            yield f"{name}: {shown(old)} -> {shown(new)}"


def item_changes(old: list[Any], new: list[Any]) -> list[str]:
    return [f"- {shown(x)}" for x in old if x not in new] + [f"+ {shown(x)}" for x in new if x not in old]


def shown(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {shown(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value))}]"
    return "(none)" if value is None else clipped(as_text(value), 200)
