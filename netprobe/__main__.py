from netprobe.support.usage import exit_with


def main(arguments: list[str]) -> int:
    from netprobe import cli  # imported here, where Ctrl-C is handled

    return cli.main(arguments)


exit_with(main)
