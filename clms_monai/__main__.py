"""`python -m clms_monai` is `clms`."""

from clms_monai.cli import main

raise SystemExit(main())
