// Package compat tests that what each release stored keeps loading.
package compat
