"""What the `hopper` and `ampere` paths share: layout, scheduling, epilogues and launching.

| Term | Means |
|---|---|
| Program | One thread block (CTA) of the persistent grid |
| Band | The one or two rows of tiles that a program multiplies at once |
| Batch tile | The tokens that a program multiplies at once |
| Unit | One output tile, which is a band by a batch tile |
| Step | One turn of the main loop, over 64 or 128 columns. It fills one pipeline stage |
| Segment | The consecutive steps of one unit that one program takes |
| Piece | A segment of a unit that stream-K has split among programs |
| Line | 128 bytes of the laid-out weight |
| Panel | 128 rows of 64 bytes, swizzled as tensor cores read them |
| Arena | The shared memory that a kernel lays out itself |
| Product | Within a tile, one of the two MMAs of 64 rows |
| g, q | A thread's quad in its warp (`lane // 4`), and its place in that quad (`lane % 4`) |
"""
