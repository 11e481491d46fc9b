// Package incompatible makes the error that says stored state does not fit the
// program that loads it. Users know it as checkpoint.ErrIncompatible.
package incompatible

import (
	"errors"
	"fmt"
)

// Err is checkpoint.ErrIncompatible.
var Err = errors.New("checkpoint is incompatible")

// Errorf returns an error that matches Err and says what does not fit.
func Errorf(format string, args ...any) error {
	return fmt.Errorf("%w: %w", Err, fmt.Errorf(format, args...))
}
