"""`predict`: segment scans, and write their masks, measurements, review table and report."""

from collections import ChainMap, Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from monai.data import MetaTensor
from torch import Tensor, nn

from clms_monai.bundle.config_items import Components
from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.bundle.site_router import Route, SiteRouter
from clms_monai.engine.progress import create_case_reporter
from clms_monai.error_messages import prefix_errors
from clms_monai.errors import InputError
from clms_monai.evaluation.mask_directory import (
    PENDING_DIRECTORY_NAME,
    MaskDirectory,
    compute_scan_fingerprint,
)
from clms_monai.io import (
    Case,
    find_cases,
    parse_mask_format,
    read_case,
    validate_mask_format,
    write_mask,
    write_probabilities,
)
from clms_monai.io.masks import PROBABILITIES_DIRECTORY_NAME, get_probabilities_path
from clms_monai.io.validation import format_truncated_list
from clms_monai.io.writing import decode_file_name, hash_file
from clms_monai.methods.mask_classification import classify_masks
from clms_monai.redaction import get_logger
from clms_monai.runtime.allocator import retain_freed_memory
from clms_monai.runtime.devices import is_out_of_memory, select_device
from clms_monai.runtime.distributed import barrier, gather_objects, get_rank, get_world_size, is_main_process
from clms_monai.runtime.hashing import compute_fingerprint
from clms_monai.selection.quality import compute_quality
from clms_monai.workflows.classifier import create_classifier_input
from clms_monai.workflows.journal import PLUS_TABLE_NAME, REVIEW_TABLE_NAME, PredictionJournal
from clms_monai.workflows.memory_advice import LOWER_BATCH_SIZE, format_memory_advice, translate_out_of_memory
from clms_monai.workflows.output_guard import ADVICE, lock_output, validate_output_directory
from clms_monai.workflows.prediction_summary import PredictionSummary
from clms_monai.workflows.scan_loading import preprocess_case

logger = get_logger(__name__)

_LOGGED_REVIEW_COUNT = 3


class _LoadedScan(NamedTuple):
    """A scan's `image` (C, *spatial) as it was read, and its content hash."""

    image: MetaTensor
    fingerprint: str


class _CasePrediction(NamedTuple):
    """A case's `mask` (*spatial), its `probabilities` (K, *spatial) if they are written, and its journal `entry`."""

    mask: Tensor
    probabilities: Tensor | None
    entry: dict[str, Any]


@dataclass(kw_only=True)
class Prediction:
    """Segments each case. A failed case does not stop the run; one `InputError` at the end lists all failures.

    Args:
        settings: the JSON configs of the network and the three components, which identify a repeated run.
    """

    model: Path
    data: Path
    output: Path
    network: nn.Module
    preprocessing: Callable
    inferer: Callable
    postprocessing: Callable
    settings: dict[str, Any]
    site: str | None = None
    split: str | None = None
    series: str | None = None
    state: str | None = None
    format: str | None = None
    probabilities: bool = False
    review: bool = True
    report: bool = True
    device: Any = None

    def __post_init__(self) -> None:
        self.output = Path(self.output)
        self.format = parse_mask_format(self.format)
        self.stored_model = ModelFolder(self.model)
        components = Components(self.preprocessing, self.inferer, self.postprocessing)
        self.router = SiteRouter(self.stored_model, select_device(self.device), components, self.network)
        self.forced_state = self.router.get_state(self.state) if self.state else None

    def run(self) -> Path:
        """Write the outputs of every case that lacks them, and return `output`."""
        validate_output_directory(self.output)
        validate_output_directory(self.output / PROBABILITIES_DIRECTORY_NAME)
        cases = find_cases(
            self.data,
            site=self.site,
            split=self.split,
            series=self.series,
            model_channel_count=self.stored_model.metadata.in_channels,
        )
        with translate_out_of_memory(self.router.device):
            states = [self.forced_state] if self.forced_state else self.router.states.values()
            for state in states:
                self.router.get_model(state)  # a damaged model is one error, not one for every case
        with lock_output(self.output, self.output / PENDING_DIRECTORY_NAME / "lock"), retain_freed_memory():
            journal = PredictionJournal(self.output, self._create_journal_header())
            try:
                self._existing_masks = MaskDirectory(self.output)
                self._validate_no_overwrite(cases, journal)
                self._summary = PredictionSummary(self._existing_masks, journal.header, cases, report=self.report)
                existing_count = sum(bool(self._existing_masks.find_files(case.id)) for case in cases)
                logger.info("Using %d cases, of which %d already have a mask.", len(cases), existing_count)
                barrier()  # every process lists the existing masks before any writes one
                local_failures = self._predict_cases(cases[get_rank() :: get_world_size()], journal)
                all_failures = ChainMap(*gather_objects(local_failures))
            finally:
                if is_main_process():
                    journal.close()
            self._summary.write(journal.cases, all_failures)
        failures = {case.id: all_failures[case.id] for case in cases if case.id in all_failures}
        if is_main_process():
            self._log_results({case.id: journal.cases[case.id] for case in cases if case.id not in failures})
        if failures:
            heading = f"{len(failures)} of {len(cases)} cases failed:"
            messages = [f"case {case_id}: {message}" for case_id, message in failures.items()]
            raise InputError("\n- ".join([heading, *messages]))
        return self.output

    def _compute_run_fingerprint(self) -> str:
        # The batch size does not affect the masks, so a run may resume with a lower one.
        settings = {**self.settings, "inferer": {**self.settings["inferer"], "sw_batch_size": None}}
        values = [self.stored_model.digest, settings, self.state, self.format]
        if not self.review:
            values.append("unrated")
        return compute_fingerprint(values)

    def _create_journal_header(self) -> dict[str, Any]:
        record = self.stored_model.record
        header: dict[str, Any] = {"job": self._compute_run_fingerprint()}
        header |= {key: record[key] for key in ("task", "classes", "label_map")}
        if record["classifier"]:
            header["plus_threshold"] = record["classifier"]["threshold"]
        if record["class_values"]:
            header["class_values"] = record["class_values"]
        sites = self.stored_model.metadata.sites
        header["sites"] = [site.name for site in sites]
        header["method"] = sites[-1].method if len(sites) > 1 else None
        return header

    def _validate_no_overwrite(self, cases: list[Case], journal: PredictionJournal) -> None:
        foreign_paths = []
        for case in cases:
            if case.id not in journal.cases:
                foreign_paths += self._existing_masks.find_files(case.id)
                # Even if this run writes no probabilities, `evaluate` would pair that file with the new mask.
                if (path := get_probabilities_path(self.output, case.id)).exists():
                    foreign_paths.append(path)
        if foreign_paths:
            names = format_truncated_list(path.relative_to(self.output) for path in foreign_paths)
            raise InputError(f"{self.output}: already holds {names}, and files are never overwritten. {ADVICE}")

    def _format_memory_advice(self, step: Callable, error: BaseException) -> str:
        if step != self._segment_scan or isinstance(error, MemoryError):
            return format_memory_advice(torch.device("cpu"), ())
        remedies = [LOWER_BATCH_SIZE] if getattr(self.inferer, "sw_batch_size", 1) != 1 else []
        if self.probabilities:
            remedies.append("set probabilities=false")
        return format_memory_advice(self.router.device, remedies)

    def _predict_cases(self, cases: list[Case], journal: PredictionJournal) -> dict[str, str]:
        """Segment `cases`, while one I/O thread reads the next scan and writes the previous mask.

        Returns:
            The error message of each failed case, by case id.
        """
        failures: dict[str, str] = {}
        report_progress = create_case_reporter(len(cases))

        def run_step(step: Callable, case: Case, *arguments: Any) -> Any:
            """Return the result of `step`, or record its failure and return None."""
            try:
                return step(case, *arguments)
            except InputError as error:
                failures[case.id] = str(error)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                failures[case.id] = f"{case.images[0]}: ran out of memory. {self._format_memory_advice(step, error)}"
            return None

        with ThreadPoolExecutor(1) as io_executor:
            # The generator submits one read at a time, which bounds the number of scans in memory.
            read_futures = (io_executor.submit(run_step, self._read_scan, case, journal) for case in cases)
            read_future = next(read_futures, None)
            write_future: Future | None = None
            for done_count, case in enumerate(cases, start=1):
                assert read_future is not None
                scan = read_future.result()
                read_future = next(read_futures, None)
                prediction = None if scan is None else run_step(self._segment_scan, case, scan.image)
                if prediction is not None:
                    if write_future is not None:
                        write_future.result()
                    write_future = io_executor.submit(run_step, self._write_prediction, case, journal, scan, prediction)
                report_progress(done_count)
            if write_future is not None:
                write_future.result()
        return failures

    def _read_scan(self, case: Case, journal: PredictionJournal) -> _LoadedScan | None:
        """Return the case's scan, or None if all of its outputs exist."""
        validate_mask_format(case, self.format)
        image = read_case(case)
        fingerprint = compute_scan_fingerprint(image)
        if mask_paths := self._existing_masks.find_files(case.id):
            entry = journal.cases[case.id]
            named_site = self.forced_state or self.router.find_state(case.site)
            if entry["scan"] != fingerprint or (named_site and named_site.name != entry["state"]):
                raise InputError(f"{mask_paths[0]}: is the mask of another scan or site. Delete it, or change output.")
            has_probabilities = get_probabilities_path(self.output, case.id).exists()
            is_complete = entry["file"] and (has_probabilities or not self.probabilities)
            if is_complete and not self._existing_masks.has_stale_probabilities(case.id):
                self._summary.add_case(case, image, entry)
                return None
        return _LoadedScan(image, fingerprint)

    def _needs_probabilities(self, case: Case) -> bool:
        """An existing probability map is rewritten with its mask, so that the two always describe the same scan."""
        return self.probabilities or get_probabilities_path(self.output, case.id).exists()

    def _segment_scan(self, case: Case, image: MetaTensor) -> _CasePrediction:
        """Segment `image` (C, *spatial) with the state that is forced or routed."""
        scan = preprocess_case(self.router.source_model, case, image)
        route = Route(self.forced_state, "option") if self.forced_state else self.router.route_scan(scan, case.site)
        model = self.router.get_model_for_scan(route.state, scan)
        output = model.infer(scan.image)
        entry: dict[str, Any] = {"state": route.state.name, "state_from": route.reason, "quality": None}
        if self.review:
            entry["quality"] = round(compute_quality(model, scan.image, model.postprocess(output)), 4)
        if self.router.classifier is not None:
            masks = create_classifier_input(model.postprocess(output), model.spec.class_count)
            entry["plus"] = classify_masks(self.router.classifier, masks)
        with prefix_errors(case.images[0]):
            labels, probabilities = model.restore(scan, output, with_probabilities=self._needs_probabilities(case))
        return _CasePrediction(labels[0], probabilities, entry)

    def _write_prediction(
        self, case: Case, journal: PredictionJournal, scan: _LoadedScan, prediction: _CasePrediction
    ) -> None:
        """Stage and hash the files, record the case, and only then publish the files, the mask last."""
        image, fingerprint = scan
        mask, probabilities, entry = prediction
        entry |= {"scan": fingerprint, "foreground": int(torch.count_nonzero(mask))}
        entry["probabilities"] = probabilities is not None
        staging_directory = journal.staging_directory
        staged_paths = []
        if probabilities is not None:
            path = write_probabilities(probabilities, like=image, directory=staging_directory, case=case)
            entry["probabilities_hash"] = hash_file(path)
            staged_paths.append(path)
        if mask_paths := self._existing_masks.find_files(case.id):
            # The existing mask may have been edited, so it stays, and so does the record of the original.
            previous_entry = journal.cases[case.id]
            entry["file"] = previous_entry["file"] or decode_file_name(mask_paths[0].name)
            entry |= {key: previous_entry[key] for key in ("foreground", "mask_hash") if key in previous_entry}
        else:
            path = write_mask(
                mask,
                like=image,
                folder=staging_directory,
                case=case,
                classes=self.stored_model.classes,
                format=self.format,
                class_values=self.stored_model.metadata.class_values,
            )
            entry |= {"file": decode_file_name(path.name), "mask_hash": hash_file(path)}
            staged_paths.append(path)
        journal.record_case(case.id, entry)
        for path in staged_paths:
            destination = self.output / path.relative_to(staging_directory)
            destination.parent.mkdir(exist_ok=True)
            path.replace(destination)
        self._summary.add_case(case, image, entry, mask)

    def _log_results(self, entries: dict[str, dict[str, Any]]) -> None:
        if not entries:
            return
        if empty_ids := [case_id for case_id, entry in entries.items() if not entry["foreground"]]:
            logger.warning("No foreground was predicted for %s.", format_truncated_list(empty_ids))
        state_counts = Counter(entry["state"] for entry in entries.values())
        states_text = ", ".join(f"{name} ({count})" for name, count in state_counts.items())
        logger.info("Masks of %d cases are in %s. Site states used: %s.", len(entries), self.output, states_text)
        if self.router.classifier is not None:
            logger.info("Probabilities of Plus disease, for research only: %s", self.output / PLUS_TABLE_NAME)
        if self.review:
            ranked_ids = sorted(entries, key=lambda case_id: entries[case_id]["quality"])
            first_ids = ", ".join(ranked_ids[:_LOGGED_REVIEW_COUNT])
            logger.info("Review first: %s. The whole list is %s.", first_ids, self.output / REVIEW_TABLE_NAME)
