// Package dataset feeds a recommender from slot-format files, a pass at a time.
//
// Each line of a file is one example, as fields of the form SLOT:VALUE:
//
//	click:1 price:0.25 user:7305 items:81 items:4420
//
// A [Feed] loads a pass into memory, shuffles it, hands its keys to an embedding cache, and
// loads the next pass while this one trains. It is a checkpoint part, which holds its seed and
// its position, so a run that resumes sees the batches of an unbroken one.
//
// Tabs, commas and semicolons count as spaces. CRLF, a byte order mark and a slot's name in
// another letter case are accepted. A line above 4 MiB is an error, and so is a sparse slot
// that no example of a pass has. A pass takes 8 bytes for each key and example, and 4 for each
// float and sparse slot.
package dataset
