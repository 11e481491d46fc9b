// Package compat tests that the examples of each release keep working, and that what each
// release stored keeps loading.
package compat
