"""Where each 64-bit word lies in the ledger, in a launch's arguments and in the arena.

The Triton kernels, the CPU implementation and the host's readers all go by these numbers.
None of them reaches a file, so they may change freely.
"""

import zlib

# Row spaces. Each has its own count of live rows, and one mark for each row.
TOKENS, LOGITS, DRAFT = range(3)
POOLED = 3  # the tokens of every data-parallel replica, as this rank's experts get them
SPACES = 4

# The ledger, part one: words that outlive a step.
STEP = 0
ARMED = 1  # the arena is free while this generation exceeds TAKEN
TAKEN = 2
MAPPED_BLOCKS = 3  # KV blocks that have memory behind them
FLAGS_AT = 4  # start of one word of flags for each site, at the ledger's end
TICKET = 5  # while this exceeds SPENT, a wanted site copies its operands though they are healthy
SPENT = 6
LIVE = 7
MARKS_AT = LIVE + SPACES
MARKS_SIZE = MARKS_AT + SPACES

# Part two, up to the sites' flags: cleared before each step.
LAUNCHES = MARKS_SIZE + SPACES
SNAPSHOT = LAUNCHES + 1  # the generation that this step's first hit took, or 0
LAST_HIT = LAUNCHES + 2  # (hits so far) << 32 | (the latest one's site + 1)
REDEEMED = LAUNCHES + 3  # the site that spent the ticket in this step + 1, or 0
FINISHED = LAUNCHES + 4  # programs of a wanted site's launch that are done with their scan
HITS = LAUNCHES + 5
HIT_SITE, HIT_FLAGS, HIT_ROWS = range(3)
HIT_WORDS = 3
MAX_HITS = 15
# One wave on an H100 or a B200, and few enough that one atomic each costs nothing.
MAX_PROGRAMS = 640
# For each row of logits that several programs share: those with a candidate << 32 | those done.
TALLIES = HITS + MAX_HITS * HIT_WORDS
SITES = TALLIES + MAX_PROGRAMS // 2
SITE_ORDER = 0  # 1 for the step's first launch; 0 if the site did not run
SITE_PEAK = 1  # dtype << 32 | (largest sign-masked bits + 1)
SITE_HAZARD = 2  # 1 if an operand under the rule HAZARD was not finite
SITE_WORDS = 3

PAUSED = 1 << 59  # in place of every count of live rows: nothing at all is scanned

# A site's flags. A muted site still records its hits, but leaves the arena to other faults.
MUTED, WANTED, ONE_REQUEST_WANTED = 1, 2, 4
ROW_PICKER = 40507  # a prime, by which the step's number picks the row that a ticket centres on

# A hit's flags.
BAD_OUTPUT, BAD_INPUT, EMPTY_ROW = 1, 2, 4

# A row's mark is one byte: the number of the hit at which it went bad, and two flags.
MARK_HIT = 0x0F
MARK_POISONED = 0x10  # its request already has an incident, so its cache may be bad
MARK_IGNORED = 0x20

# One launch: these words, then OPERAND_WORDS for each operand. Scanned operands come first.
SITE, SPACE, ROW_BASE, EXPECTS_POISON, PAGE_SIZE = range(5)
PAGES_PER_BLOCK = 5  # above 1 where the kernel's pages are smaller than the engine's KV blocks
VALUES = 6  # integers that the host wants back with the operands
MAX_VALUES = 4
COUNT = VALUES + MAX_VALUES
BUDGET = COUNT + 1  # the arena's size in bytes
INDEX_OF = COUNT + 2  # for PAGES and each index kind below: that operand's position + 1, or 0
CALL_WORDS = INDEX_OF + 5

ADDRESS, META, LIMIT, OFFSET = range(4)
SIZES, STRIDES = 4, 8
MAX_DIMS = 4
OPERAND_WORDS = 12
MAX_OPERANDS = 12
MAX_SCANS = 5
TAG = 1 << 62 | 1  # a launch's word travels as `word << 1 ^ TAG`. See kernels/words.py

# How one scan is shared out. Program p has part `p % 2**PARTS_SHIFT` of row `p >> PARTS_SHIFT`.
# HOP is the bytes from one row to the next, or 0 unless each share is one run of whole vectors.
COLUMNS, SHARE, HOP, PARTS_SHIFT = range(4)
SHARE_WORDS = 4
ACROSS_ROWS = 32  # as PARTS_SHIFT: the shares run on from one row into the next
TILE_BYTES = 16 << 10  # what a program loads at once
GATHERED = 256  # the same in elements, where they are not contiguous

# META's four-bit fields, by shift. The caller's code supplies KEEP, RULE, FLAG and NAME.
KEEP_SHIFT, RULE_SHIFT, FLAG_SHIFT, WIDTH_SHIFT, DTYPE_SHIFT, DIMS_SHIFT = range(0, 24, 4)
PACKED = 1 << 24  # each row is contiguous, and worth a loop of vector loads
UNSIGNED = 1 << 25
NEGATIVE_ZERO_IS_NAN = 1 << 26
ALLOW_MASK = 1 << 27
# The operand's vectors along axis 2 lie in slots, which an int32 map names. Its strides are those
# of the gathered copy. Two words that it does not need hold the map's address and the slots' count.
MAPPED = 1 << 28
CACHED = 1 << 29  # it holds what earlier steps left
MAP_ADDRESS, MAP_SLOTS = STRIDES + 3, OFFSET
NAME_SHIFT = 32

# KEEP: what to copy when not everything fits.
PAGES, QUERY_STARTS, KEY_STARTS, TABLE, LENGTHS, WHOLE, ROWS, HEADS, KEYS, MAP = range(10)
# RULE: what counts as bad on the healthy path.
# HAZARD scans every row, also in a step with no live rows, never makes a hit and is not copied.
UNSCANNED, FINITE, MASKED, CANDIDATES, HAZARD = range(5)

# The arena's header: the launch's words, then what the copy did.
OPERANDS_AT = CALL_WORDS
OUTCOME = OPERANDS_AT + MAX_OPERANDS * OPERAND_WORDS
OUT_STEP, OUT_GENERATION, OUT_LIVE, OUT_SCOPE, OUT_REQUEST = range(OUTCOME, OUTCOME + 5)
OUT_IDS_AT, OUT_PAGES, OUT_PAGES_WANTED, OUT_BAD_IDS, OUT_USED = range(OUTCOME + 5, OUTCOME + 10)
KEPT = OUTCOME + 10
KEPT_AT, KEPT_START, KEPT_STOP, KEPT_HEAD = range(4)  # KEPT_AT is 0 if it was left out
KEPT_WORDS = 4
HEADER_BYTES = 8 * (KEPT + MAX_OPERANDS * KEPT_WORDS + 1) // 16 * 16

# OUT_SCOPE. BAD_REQUESTS is ALL, but of a healthy request's KV pages only the newest is kept.
ALL, BAD_REQUESTS, ONE_REQUEST, ONE_HEAD = range(4)
WINDOW_ROWS = 32  # stands for "one request" at a site that has no request boundaries

# A table of held launches: one word, an entry for each launch, and then the events.
COPY_IS_DUE, ENTRIES = 0, 1
# An entry is the launch's words, its scans' shares, and the place of its first row's events.
ENTRY_SHARES = OUTCOME
ENTRY_EVENTS = ENTRY_SHARES + MAX_SCANS * SHARE_WORDS
ENTRY_WORDS = ENTRY_EVENTS + 1
# Event 0 is the first launch that wants the ticket. Each row then has two: the first launch with a
# bad output there, and the first with a bad input. The earlier an event, the larger its word:
# FIRST_EVENT - (entry << 35 | scan << 32 | row), or 0 for none.
FIRST_EVENT = 1 << 62
TICKET_SCAN = 7  # in place of the scan, since a launch spends the ticket after all of its scans

# Where one layer's recurrent state lies. Strides count elements.
STATE_AT, STATE_STRIDE, SLOTS, CONV_AT, CONV_STRIDES = range(5)
CONV_TOKENS, SLOT_TABLE_AT, SLOT_TABLE_STRIDE, SLOT_TABLE_COLUMNS, TOKENS_PER_SLOT = range(7, 12)
STORE_WORDS = 12
# What was found before the forward, for one request in one layer. These words have 32 bits.
STATE_SLOT = 0  # first, so that a probe can take these rows for a block table
SCANNED_AT = 1  # the request's length if the peaks are this step's, or else 0
CONV_PEAK = 2  # a peak is the largest sign-masked bits, or -1 if there was nothing to read
STATE_PEAKS = 3  # one for each head

# Triton's cache key covers a kernel's source, but not the constants that it reads from a module.
FINGERPRINT = zlib.crc32(repr([item for item in globals().items() if item[0].isupper()]).encode())
