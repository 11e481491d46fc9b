package server

import "time"

// mailboxSize bounds the unread messages from one trainer to another.
const mailboxSize = 16

// A mailRoute names the mailbox between two trainers.
type mailRoute struct{ from, to uint32 }

func (s *session) mailbox(r mailRoute) (chan []byte, error) {
	if err := checkTrainer(max(r.from, r.to), s.opts); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.mailboxes[r] == nil {
		s.mailboxes[r] = make(chan []byte, mailboxSize)
	}
	return s.mailboxes[r], nil
}

func (s *session) send(r mailRoute, data []byte) error {
	mailbox, err := s.mailbox(r)
	if err != nil {
		return err
	}
	select {
	case mailbox <- data:
		return nil
	case <-time.After(s.opts.Timeout):
		return s.interruptForTimeout("trainer %d read no message", r.to)
	case <-s.training.Done():
		return s.err()
	}
}

func (s *session) receive(r mailRoute) ([]byte, error) {
	mailbox, err := s.mailbox(r)
	if err != nil {
		return nil, err
	}
	select {
	case data := <-mailbox:
		return data, nil
	case <-time.After(s.opts.Timeout):
		return nil, s.interruptForTimeout("trainer %d sent no message", r.from)
	case <-s.training.Done():
		return nil, s.err()
	}
}
