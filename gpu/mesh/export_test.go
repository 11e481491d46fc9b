package mesh

import "time"

// SetTimeout lets a test join at leisure, and then be impatient.
func (m *Mesh) SetTimeout(timeout time.Duration) { m.opts.Timeout = timeout }
