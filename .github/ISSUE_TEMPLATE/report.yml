name: Report from your cards
description: A failure, a wrong answer, a slow start, or a machine on which all went well
body:
  - type: textarea
    id: what
    attributes:
      label: What happened
      description: The command that you ran, what you expected, and what you got. For a wrong answer, the request too.
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The report of tandem doctor
      description: >-
        Stop the server, then paste the output of `python run.py doctor MODEL`, with the flags that you serve with.
        If you have no model yet, leave `MODEL` out. The report holds no keys, addresses or home paths.
        If the command fails, paste what it printed.
      render: text
    validations:
      required: true
  - type: textarea
    id: log
    attributes:
      label: The server's log
      description: From the start to the fault. Nothing is removed from a log, so read it before you paste it.
      render: text
  - type: input
    id: board
    attributes:
      label: Motherboard, CPU and slots
      description: Whether two cards can reach each other depends on them, and `doctor` does not report them.
      placeholder: X870E, Ryzen 9 9950X, two slots at PCIe 5.0 x8
