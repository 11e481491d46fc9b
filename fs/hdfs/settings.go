package hdfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	iofs "io/fs"
	"math"
	"net"
	"net/url"
	"os"
	"os/user"
	"regexp"
	"strconv"
	"strings"
	"time"

	gohdfs "github.com/colinmarc/hdfs/v2"
	"github.com/colinmarc/hdfs/v2/hadoopconf"
	"github.com/dustin/go-humanize"
)

const (
	defaultPort    = "8020"
	defaultTimeout = time.Minute
	// heartbeat is half of the time for which a DataNode lets a writer stay silent.
	heartbeat    = 30 * time.Second
	defaultUmask = 0o022
)

type dialFunc func(ctx context.Context, network, address string) (net.Conn, error)

// settings is what the options, the environment and the Hadoop configuration
// come to together.
type settings struct {
	client      gohdfs.ClientOptions
	kerberos    *kerberos // nil without Kerberos
	dial        dialFunc
	timeout     time.Duration
	heartbeat   time.Duration
	keyServer   string // for NameNodes that name none
	umask       iofs.FileMode
	replication int   // 0 for the server's default
	blockSize   int64 // 0 for the server's default
}

func loadSettings(host string, opts Options) (s settings, err error) {
	if opts.Timeout < 0 {
		return s, fmt.Errorf("the timeout %v is negative", opts.Timeout)
	}
	s.timeout = cmp.Or(opts.Timeout, defaultTimeout)
	s.heartbeat = heartbeat
	s.dial = opts.dial
	if s.dial == nil {
		s.dial = (&net.Dialer{Timeout: s.timeout}).DialContext
	}
	conf, err := loadConf(cmp.Or(opts.ConfDir, os.Getenv("HADOOP_CONF_DIR")))
	if err != nil {
		return s, fmt.Errorf("no valid Hadoop XML configuration: %w", err)
	}
	s.client = gohdfs.ClientOptionsFromConf(conf)
	s.client.UseDatanodeHostname = strings.EqualFold(conf["dfs.client.use.datanode.hostname"], "true")
	s.keyServer = cmp.Or(conf["hadoop.security.key.provider.path"], conf["dfs.encryption.key.provider.uri"])
	s.client.Addresses, err = namenodes(conf, host)
	if err != nil {
		return s, err
	}
	if err := s.setFileDefaults(conf); err != nil {
		return s, err
	}
	err = s.setIdentity(opts)
	return s, err
}

// namenodes returns the addresses that a URL's host stands for.
func namenodes(conf hadoopconf.HadoopConf, host string) ([]string, error) {
	if host == "" {
		defaultFS, err := url.Parse(cmp.Or(conf["fs.defaultFS"], conf["fs.default.name"]))
		if err != nil || defaultFS.Scheme != "hdfs" || defaultFS.Host == "" {
			return nil, errors.New("the URL has no host, and fs.defaultFS in the Hadoop configuration is not an hdfs:// URL")
		}
		host = defaultFS.Host
	}
	addresses := []string{host}
	for service := range strings.SplitSeq(conf["dfs.nameservices"], ",") {
		if strings.TrimSpace(service) == host {
			addresses = conf.NamenodesForNameservice(host)
		}
	}
	if len(addresses) == 0 {
		return nil, fmt.Errorf("the nameservice %s has no dfs.namenode.rpc-address in the Hadoop configuration", host)
	}
	for i, address := range addresses {
		u := url.URL{Host: address}
		addresses[i] = net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), defaultPort))
	}
	return addresses, nil
}

// setFileDefaults reads the settings that Hadoop leaves to the client.
func (s *settings) setFileDefaults(conf hadoopconf.HadoopConf) error {
	if value := conf["dfs.replication"]; value != "" {
		n, err := strconv.ParseUint(value, 10, 15)
		if err != nil || n == 0 {
			return fmt.Errorf("dfs.replication is %q, not a positive number", value)
		}
		s.replication = int(n)
	}
	if value := conf["dfs.blocksize"]; value != "" {
		size := strings.ToLower(value)
		if strings.TrimRight(size, "kmgt") != size {
			size += "ib" // Hadoop's suffixes are binary
		}
		n, err := humanize.ParseBytes(size)
		if err != nil || n == 0 || n%512 != 0 || n > math.MaxInt64 {
			return fmt.Errorf("dfs.blocksize is %q, not a multiple of 512 such as 128m", value)
		}
		s.blockSize = int64(n)
	}
	s.umask = defaultUmask
	if value := conf["fs.permissions.umask-mode"]; value != "" {
		var ok bool
		s.umask, ok = parseUmask(value)
		if !ok {
			return fmt.Errorf("fs.permissions.umask-mode is %q, not a mask such as 027 or u=rwx,g=rx,o=", value)
		}
	}
	return nil
}

var symbolicUmask = regexp.MustCompile(`^u=([rwx-]*),g=([rwx-]*),o=([rwx-]*)$`)

// parseUmask reads an octal mask, or a symbolic list of what is allowed.
func parseUmask(value string) (mask iofs.FileMode, ok bool) {
	classes := symbolicUmask.FindStringSubmatch(value)
	if classes == nil {
		n, err := strconv.ParseUint(value, 8, 9)
		return iofs.FileMode(n), err == nil
	}
	for _, allowed := range classes[1:] {
		for _, permission := range "rwx" {
			mask <<= 1
			if !strings.ContainsRune(allowed, permission) {
				mask |= 1
			}
		}
	}
	return mask, true
}

// setIdentity chooses between Kerberos and a plain name.
func (s *settings) setIdentity(opts Options) (err error) {
	secure := s.client.KerberosClient != nil
	s.client.KerberosClient = nil // only a placeholder
	switch {
	case !secure && opts.Keytab != "":
		return errors.New("a keytab is given, but hadoop.security.authentication in the Hadoop configuration is not kerberos")
	case !secure:
		s.client.User = cmp.Or(opts.User, os.Getenv("HADOOP_USER_NAME"))
		if s.client.User != "" {
			return nil
		}
		current, err := user.Current()
		if err != nil {
			return fmt.Errorf("set HADOOP_USER_NAME, since this process has no user name: %w", err)
		}
		s.client.User = current.Username
		return nil
	case s.client.KerberosServicePrincipleName == "":
		return errors.New("the Hadoop configuration asks for Kerberos but has no dfs.namenode.kerberos.principal")
	default:
		s.kerberos, err = newKerberos(opts)
		return err
	}
}
