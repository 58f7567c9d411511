"""`adapt`: a model directory and a site's scans in, a new model directory out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from clms_monai.bundle.metadata import SiteMetadata
from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.bundle.site_router import SiteRouter
from clms_monai.bundle.writer import create_site_entry, save_adapted_model
from clms_monai.data.scan import Scan
from clms_monai.engine.adaptation import AdaptationInputs, AdaptationResult, adapt_to_scans
from clms_monai.errors import InputError
from clms_monai.methods.base import Method
from clms_monai.models.model import SegmentationModel
from clms_monai.models.routing import compute_site_signature
from clms_monai.redaction import get_logger
from clms_monai.reporting.adaptation import write_adaptation_report
from clms_monai.reporting.adaptation_examples import create_adaptation_record
from clms_monai.runtime.distributed import is_main_process
from clms_monai.runtime.hashing import compute_fingerprint
from clms_monai.selection.judge import Judge
from clms_monai.workflows.cohort import Cohort, list_sites
from clms_monai.workflows.input_shapes import translate_unsupported_shapes
from clms_monai.workflows.memory_advice import LOWER_BATCH_SIZE
from clms_monai.workflows.method_inputs import MethodInputs
from clms_monai.workflows.output_guard import is_finished, validate_distinct_models, validate_replaceable_file
from clms_monai.workflows.runner import Runner
from clms_monai.workflows.scan_loading import list_scan_tensors

logger = get_logger(__name__)


@dataclass(kw_only=True)
class Adaptation(MethodInputs):
    """Runs a method on a site's scans. The new directory keeps every earlier site's state beside the new one.

    Args:
        source: the model to adapt.
        name: the method's name, for messages and for the model's metadata.
        settings: the configs of the method and the judge, as JSON.
        judged: whether `judge` selects the result; otherwise the last step is kept. None leaves it to the method.
    """

    source: ModelFolder
    cohort: Cohort
    name: str
    method: Method
    judge: Judge
    runner: Runner
    settings: dict[str, Any]
    judged: bool | None = None
    report: bool = True

    def __post_init__(self) -> None:
        if self.judged is None:
            self.judged = self.method.requirements.judge
        # The batch size also limits that of inference, so that lowering it helps when memory runs out.
        components = self.source.build_components(batch_size=self.method.batch_size)
        self.router = SiteRouter(self.source, self.runner.device, components)
        self.cohort.model_channel_count = self.source.metadata.in_channels
        self.site_names = list_sites(self.cohort.adaptation_cases) or [self._create_site_name()]

    @property
    def state_name(self) -> str:
        return "+".join(self.site_names)

    @property
    def report_path(self) -> Path:
        return self.runner.run_directory / "report.html"

    def run(self) -> Path:
        output = self.runner.output
        requirements = self.method.requirements
        validate_distinct_models(output, self.source.path)
        if self.report:
            validate_replaceable_file(self.report_path, b"<title>Adaptation")
        self.validate_options(self.name, requirements, self.source)
        with self.runner.open_output(self._list_memory_remedies()):
            requirements.validate_model(self.router.source_model, self.name)
            inputs = self.load_inputs(requirements, self.router, self.cohort, self.runner.cache)
            run_fingerprint = self._compute_run_fingerprint(inputs)
            if is_finished(output, run_fingerprint):
                logger.info("%s already holds this model.", output)
            else:
                self._adapt_and_save(inputs, run_fingerprint)
        return output

    def _create_site_name(self) -> str:
        names = (f"site_{index}" for index in count(len(self.source.sites) + 1))
        return next(name for name in names if self.router.find_state(name) is None)

    def _list_memory_remedies(self) -> list[str]:
        remedies = [LOWER_BATCH_SIZE] if self.method.batch_size > 1 else []
        if self.source.metadata.preset == "full":
            remedies.append("use a model trained with preset=compact")
        return remedies

    def _compute_run_fingerprint(self, inputs: AdaptationInputs) -> str:
        settings = [self.source.digest, self.settings, self.judged, self.site_names, self.runner.seed, self.priors]
        scan_counts = [len(inputs.scans), len(inputs.auxiliary)]
        tensors = list_scan_tensors(inputs.scans, inputs.auxiliary, inputs.source)
        return compute_fingerprint([settings, scan_counts], tensors)

    def _adapt_and_save(self, inputs: AdaptationInputs, run_fingerprint: str) -> None:
        initial_state = self._select_initial_state(inputs.scans)
        signature = compute_site_signature(self.router.source_model, inputs.scans)
        adapted_model = None
        state = initial_state
        if self.method.requirements.per_scan:
            state = self._create_per_scan_state(initial_state, inputs.scans[0])
            outcome = "Each scan is adapted to when it is predicted."
        else:
            result = self._run_method(initial_state, inputs, run_fingerprint)
            outcome = result.reason
            if result.accepted:
                adapted_model = result.model
        used_inputs = {
            "auxiliary": bool(self.auxiliary),
            "priors": self.priors,
            "tags": any(scan.tags is not None for scan in inputs.scans),
            "labelled_cases": sum(scan.label is not None for scan in inputs.scans),
        }
        site = create_site_entry(
            self.site_names,
            method=self.name,
            cases=len(inputs.scans),
            outcome=outcome,
            started_from=initial_state.name,
            seed=self.runner.seed,
            settings={**self.settings, "judged": self.judged, **used_inputs},
            signature=signature,
        )
        save_adapted_model(self.source, self.runner.output, site, state, adapted_model, job=run_fingerprint)
        self.runner.delete_checkpoints(run_fingerprint)
        logger.info("%s Model: %s", outcome, self.runner.output)

    def _select_initial_state(self, scans: Sequence[Scan]) -> SiteMetadata:
        """Return the state that `predict` would use for most of `scans`."""
        state_counts = Counter(self.router.route_scan(scan, self.state_name).state.name for scan in scans)
        return self.router.states[state_counts.most_common(1)[0][0]]

    def _create_per_scan_state(self, initial_state: SiteMetadata, scan: Scan) -> SiteMetadata:
        """Return a state that stores the method. It runs on `scan` only to raise any error that `predict` would."""
        if self.judged:
            raise InputError(f"judge is not supported by method={self.name!r}, which adapts to each scan in `predict`.")
        state = initial_state.model_copy(update={"per_scan": self.settings["method_def"]})
        self.router.get_model_for_scan(state, scan)
        return state

    def _run_method(
        self, initial_state: SiteMetadata, inputs: AdaptationInputs, run_fingerprint: str
    ) -> AdaptationResult:
        initial_model = self.router.get_model(initial_state)
        if self.method.requirements.parts:
            inputs = replace(inputs, parts=self.router.parts)
        logger.info(
            "Adapting to %s by %s, from the state of %s: %d cases, %d slices.",
            self.state_name,
            self.name,
            initial_state.name,
            len(inputs.scans),
            sum(scan.slice_count for scan in inputs.scans),
        )
        settings = self.runner.create_settings(run_fingerprint)
        with translate_unsupported_shapes(initial_model.network, self.name):
            result = adapt_to_scans(
                initial_model, inputs, self.method, settings, judge=self.judge, use_judge=self.judged
            )
        sample_scans = [inputs.scans[index] for index in result.sample_indices]
        if not any(_has_foreground(result.model, scan) for scan in sample_scans):
            logger.warning("No foreground was predicted in these scans. Is this the right model for them?")
        if self.report and is_main_process():
            self._write_report(initial_model, result, sample_scans, len(inputs.scans))
        return result

    def _write_report(
        self, initial_model: SegmentationModel, result: AdaptationResult, scans: list[Scan], case_count: int
    ) -> None:
        if len(scans) < case_count:
            note = f"This report rates {len(scans)} of the {case_count} cases; clms predict rates all."
            result = replace(result, reason=f"{result.reason} {note}")
        record = create_adaptation_record(scans, initial_model, result, site=self.state_name, method=self.name)
        write_adaptation_report(self.report_path, record)
        logger.info("Report: %s", self.report_path)


def _has_foreground(model: SegmentationModel, scan: Scan) -> bool:
    return bool(model.postprocess(model.infer(scan.image, average_flips=False)).any())
