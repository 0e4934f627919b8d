from moose_runtime.worker.process import main

raise SystemExit(main())
