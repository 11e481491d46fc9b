package host

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"time"
)

// ServeParent is `ckpt agent`: it serves the process that started this one. socket is one of a
// pair, which has no address for another process to connect to.
func ServeParent(ctx context.Context, socket *os.File, logger *slog.Logger) error {
	anyConn, err := net.FileConn(socket)
	conn, ok := anyConn.(*net.UnixConn)
	if err != nil || !ok {
		return errors.New("the agent is started by the Python package, with a socket as its standard input")
	}
	dead := make(chan struct{})
	go func() {
		defer close(dead)
		for parent := os.Getppid(); os.Getppid() == parent; {
			time.Sleep(200 * time.Millisecond)
		}
	}()
	return (&Host{Logger: logger}).Serve(ctx, conn, dead)
}
