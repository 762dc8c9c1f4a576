from infersweep.cli import main

raise SystemExit(main())
