package checkpoint

import "syscall"

// Signal is a SIGTERM to this Loop alone. A real one cannot enter virtual time.
func (l *Loop) Signal() {
	select {
	case l.signals <- syscall.SIGTERM:
	default:
	}
}
