"""The ASGI application: MONAI Label's routes, with some replaced.

The routes are coroutines that never await during their work. They therefore run one at a time, and need no locks.
"""

from json import JSONDecodeError
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from monailabel.app import app as monai_label_application
from monailabel.interfaces.utils.app import apps

from clms_monai.errors import InputError
from clms_monai.server.app import MODEL_NAME, App
from clms_monai.server.middleware import RequestGuard


async def _handle_bad_request(request: Request, error: Exception) -> JSONResponse:
    detail = f"params: is not JSON ({error})." if isinstance(error, JSONDecodeError) else str(error)
    return JSONResponse({"detail": detail}, status_code=400)


def create_application(app: App) -> RequestGuard:
    """Return the ASGI application that serves `app`."""
    apps[""] = app  # MONAI Label's routes use this entry when the settings name no app directory
    application = FastAPI(openapi_url=None)

    # MONAI Label's training routes let a request set the devices and the import path of the new process.
    @application.get("/train/")
    async def get_training_status(check_if_running: bool = False) -> Any:
        run = app.adaptation_task.run
        if run is None or (check_if_running and not run.is_running):
            raise HTTPException(404, "No adaptation is running.")
        return run.task

    @application.post("/train/{model:path}")
    async def start_training(model: str) -> Any:
        return app.train({"model": model or MODEL_NAME})

    @application.delete("/train/")
    async def stop_training() -> Any:
        return app.adaptation_task.stop_run()

    # After an empty response the plugin uploads the scan again, whereas an error status makes Run fail.
    @application.get("/session/{session_id}")
    async def get_session(session_id: str) -> Any:
        if app.storage.find_scan(session_id) is None:
            return {}
        return app.sessions().get_session(session_id).to_json()

    application.mount("/", monai_label_application)
    for error_type in (InputError, JSONDecodeError):
        application.add_exception_handler(error_type, _handle_bad_request)
        monai_label_application.add_exception_handler(error_type, _handle_bad_request)
    return RequestGuard(application, clean_up=app.storage.clean_up)
