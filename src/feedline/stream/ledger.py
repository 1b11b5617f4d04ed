"""The cuts that one job has made. The first rank to propose one records it, and the others read it."""

from feedline.errors import StreamError
from feedline.sources.growing import EpochRange
from feedline.stream.log import Log

_EPOCHS_KEPT = 1000
_SECONDS_KEPT = 30 * 86400  # after the job's latest cut

# A sorted set of "<epoch> <question> <cut>", scored by epoch. Once full, it cannot answer for an earlier epoch.
_AGREE = """
local key, epoch, proposal, kept = KEYS[1], ARGV[1], ARGV[3], tonumber(ARGV[4])
local question = epoch .. ' ' .. ARGV[2] .. ' '
for _, record in ipairs(redis.call('ZRANGEBYSCORE', key, epoch, epoch)) do
  if string.sub(record, 1, #question) == question then return string.sub(record, #question + 1) end
end
if redis.call('ZCOUNT', key, '(' .. epoch, '+inf') >= kept then return 'forgotten' end
if proposal == '' then return false end
redis.call('ZADD', key, epoch, question .. proposal)
redis.call('ZREMRANGEBYRANK', key, 0, -kept - 1)
redis.call('EXPIRE', key, ARGV[5])
return proposal
"""


class Ledger:
    def __init__(self, log: Log, job: str) -> None:
        self._log, self._job = log, job

    def agree(self, origin: str, epoch: int, question: str, proposal: EpochRange | None) -> EpochRange | None:
        """The cut on record for this epoch and `question`, which becomes `proposal` if there was none."""
        key = f"{self._log.key}:{origin}:cuts:{self._job}"
        spelled = "" if proposal is None else f"{proposal.start} {proposal.stop} {proposal.is_last:d}"
        reply = self._log.server.call(
            key, "EVAL", _AGREE, 1, key, epoch, question, spelled, _EPOCHS_KEPT, _SECONDS_KEPT
        )
        if reply == b"forgotten":
            raise StreamError(
                f"Reader {self._job!r} of the {self._log} is more than {_EPOCHS_KEPT} epochs past epoch {epoch}, whose "
                "samples are no longer on record; keep the ranks in step, and give each new run another reader=."
            )
        if reply is None:
            return None
        start, stop, is_last = map(int, reply.split())
        return EpochRange(origin, start, stop, bool(is_last))
