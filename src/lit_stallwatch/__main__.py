from lit_stallwatch._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
