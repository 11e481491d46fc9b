package wire

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps"
)

// The errors of the protocol. Package client documents them.
var (
	ErrInterrupted = errors.New("the job was interrupted")
	ErrRefused     = errors.New("refused")
)

// sentinels are the errors that keep their identity across the wire. The first match wins.
var sentinels = []struct {
	err  error
	code codes.Code
}{
	{ErrInterrupted, codes.Aborted},
	{ps.ErrFull, codes.ResourceExhausted},
	{ErrRefused, codes.InvalidArgument},
	{checkpoint.ErrFenced, codes.AlreadyExists},
	{checkpoint.ErrCorrupt, codes.DataLoss},
	{checkpoint.ErrIncompatible, codes.FailedPrecondition},
	{checkpoint.ErrNoCheckpoint, codes.NotFound},
	{checkpoint.ErrUnknownOutcome, codes.OutOfRange},
	{context.Canceled, codes.Canceled},
	{context.DeadlineExceeded, codes.DeadlineExceeded},
}

// Refuse marks a non-nil err as a bad request, which changed nothing.
func Refuse(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", ErrRefused, err)
}

// Interrupted returns an ErrInterrupted that gives the reason.
func Interrupted(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInterrupted, fmt.Sprintf(format, args...))
}

// EncodeError turns a handler's error into a gRPC status. It never yields
// Unavailable, so that code always comes from the transport.
func EncodeError(err error) error {
	if err == nil {
		return nil
	}
	for _, s := range sentinels {
		if errors.Is(err, s.err) {
			return status.Error(s.code, err.Error())
		}
	}
	return status.Error(codes.Unknown, err.Error())
}

// DecodeError undoes EncodeError.
func DecodeError(err error) error {
	if err == nil {
		return nil
	}
	return remoteError{status.Convert(err)}
}

type remoteError struct{ status *status.Status }

func (e remoteError) Error() string              { return e.status.Message() }
func (e remoteError) GRPCStatus() *status.Status { return e.status }

func (e remoteError) Is(target error) bool {
	for _, s := range sentinels {
		if s.code == e.status.Code() {
			return target == s.err || s.code == codes.ResourceExhausted && target == ErrRefused
		}
	}
	return false
}

// Unreachable reports whether err came from a connection that is down.
func Unreachable(err error) bool { return status.Code(err) == codes.Unavailable }
