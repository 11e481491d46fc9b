// Package soak kills real trainers and cuts them off from their stores, for as long as it is asked
// to, and checks that no acknowledged save is lost.
package soak
