// Package cache owns the local folder where a save becomes durable before
// it is uploaded. It makes the decisions about that folder, and never writes to the store.
//
// A save that the store lacks leaves the cache only once a newer one can take its
// place. A writer never removes what a later writer, or another root's, has not uploaded.
//
//	cache.go      adding, listing and marking entries
//	takeover.go   what a new writer does to the folder, and how the old one learns of it
//	siblings.go   the folders of the same root under other names, and of other roots under this name
//	full.go       making room on a full disk
//	evict.go      what leaves the cache: its policy
//	recovery.go   what a restarted job uploads, and what it must report as lost
//	fetch.go      how the ranks of one host share what a load fetches
package cache
