// Package format owns what is stored under a root: the names of its files and
// folders, the manifest, and the errors that say what is wrong with them. It does
// no I/O.
//
// A manifest that [Manifest.Encode] accepts, [Decode] accepts too. One that Decode
// returns is safe to follow: its paths stay inside its checkpoint, and its sizes,
// checksums and pieces agree.
package format
