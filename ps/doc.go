// Package ps holds the tables of a parameter server.
//
// A [DenseTable] is an array of weights with an optimizer. A [SparseTable] is a
// row for each uint64 key that has been pushed: show and click counts, a scalar
// weight, an embedding and optimizer state. Both follow PaddlePaddle's update
// rules. A table may be split over servers; each holds the share that its
// [Place] names, and [ServerOf] and [DenseRange] route to them.
//
// Both are checkpoint.Snapshotters that go on serving while they are written. A
// checkpoint from any number of servers loads on any other number, and
// [OpenStored] reads one without loading it. [Follow] keeps a read-only copy of the
// tables in a root up to date, for serving.
//
// This package has no networking. Its subpackages serve tables over gRPC.
//
// A sparse row's arithmetic is in internal/rowrule, its memory in internal/rowstore, and
// its files in internal/tableformat. ps/internal/tiered moves rows between memory and a disk.
package ps
