# The server's dynamic configuration.

# Hand an activity straight to the worker that asked for it.
system.enableActivityEagerExecution:
  - value: true
# A stock server polls each shard for new tasks at most 20 times a second.
history.transferProcessorMaxPollRPS:
  - value: 200
# The inbox is a list query, of which a stock server takes 10 a second.
frontend.namespaceRPS.visibility:
  - value: 100
frontend.enableServerVersionCheck:
  - value: false
