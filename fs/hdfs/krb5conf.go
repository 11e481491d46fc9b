package hdfs

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/jcmturner/gokrb5/v8/config"
)

// A profile is what a krb5.conf and the files that it includes come to, as MIT Kerberos
// reads them. The Kerberos library knows no includes, lets the last of two settings
// win, and refuses much that distributions ship, so it gets a digest.
type profile struct {
	defaults map[string]string   // [libdefaults]
	domains  map[string]string   // [domain_realm]
	kdcs     map[string][]string // by realm
}

// loadProfile reads those of the files in a list like $KRB5_CONFIG that exist.
func loadProfile(paths string) (*profile, error) {
	p := &profile{map[string]string{}, map[string]string{}, map[string][]string{}}
	found := false
	for _, path := range filepath.SplitList(paths) {
		if _, err := os.Stat(path); errors.Is(err, os.ErrNotExist) {
			continue
		}
		found = true
		if err := p.read(path, 0); err != nil {
			return nil, err
		}
	}
	if !found {
		return nil, fmt.Errorf("there is no %s; set KRB5_CONFIG", paths)
	}
	return p, nil
}

var (
	includeLine  = regexp.MustCompile(`^include(?:dir)?\s+([^=]+)$`)
	sectionLine  = regexp.MustCompile(`^\[(.*)\]`)
	includedName = regexp.MustCompile(`^([\w-]+|[^.].*\.conf)$`)
)

// read takes a file, or a folder of them.
func (p *profile) read(path string, depth int) error {
	if depth == maxIncludeDepth {
		return fmt.Errorf("%s is included in a cycle", path)
	}
	if entries, err := os.ReadDir(path); err == nil {
		for _, entry := range entries {
			if includedName.MatchString(entry.Name()) {
				err = cmp.Or(err, p.read(filepath.Join(path, entry.Name()), depth+1))
			}
		}
		return err
	}
	file, err := os.Open(path)
	if err != nil {
		return errors.New(err.Error()) // must not pass for a missing checkpoint
	}
	defer file.Close()

	var place []string // the section, and the braces that are open in it
	lines := bufio.NewScanner(withoutBOM(file))
	for number := 1; lines.Scan(); number++ {
		line := strings.TrimSpace(lines.Text())
		key, value, isSetting := strings.Cut(line, "=")
		key, value = strings.Trim(key, " \t*"), strings.Trim(value, " \t\"")
		switch include, section := includeLine.FindStringSubmatch(line), sectionLine.FindStringSubmatch(line); {
		case strings.Contains(line, "\r"):
			return fmt.Errorf("%s:%d: lines must end in LF or CRLF", path, number)
		case include != nil:
			if err := p.read(include[1], depth+1); err != nil {
				return err
			}
		case section != nil:
			place = []string{section[1]}
		case line == "", line[0] == '#', line[0] == ';', line == "{", len(place) == 0:
		case line[0] == '}' && len(place) > 1:
			place = place[:len(place)-1]
		case !isSetting:
			return fmt.Errorf("%s:%d: expected NAME = VALUE", path, number)
		case value == "" || value[0] == '{':
			place = append(place, key)
		default:
			p.set(place, key, value)
		}
	}
	return lines.Err()
}

func (p *profile) set(place []string, key, value string) {
	switch {
	case len(place) == 1 && place[0] == "libdefaults":
		p.defaults[key] = cmp.Or(p.defaults[key], value)
	case len(place) == 1 && place[0] == "domain_realm":
		p.domains[key] = cmp.Or(p.domains[key], value)
	case len(place) == 2 && place[0] == "realms" && key == "kdc":
		p.kdcs[place[1]] = append(p.kdcs[place[1]], value)
	}
}

// config returns the settings that a login uses.
func (p *profile) config() (*config.Config, error) {
	var digest strings.Builder
	digest.WriteString("[libdefaults]\ndns_lookup_kdc = true\n") // MIT's default
	booleans := map[string]string{"on": "true", "off": "false", "nil": "false"}
	for _, key := range strings.Fields(`default_realm dns_lookup_kdc udp_preference_limit clockskew ticket_lifetime renew_lifetime
		forwardable proxiable canonicalize noaddresses allow_weak_crypto`) {
		if value, ok := p.defaults[key]; ok {
			fmt.Fprintf(&digest, "%s = %s\n", key, cmp.Or(booleans[strings.ToLower(value)], value))
		}
	}
	for _, key := range []string{"default_tkt_enctypes", "default_tgs_enctypes", "permitted_enctypes"} {
		if value := cmp.Or(p.defaults[key], p.defaults["permitted_enctypes"]); value != "" {
			fmt.Fprintf(&digest, "%s = %s\n", key, strings.Join(enctypes(value), " "))
		}
	}
	digest.WriteString("[realms]\n")
	for realm, kdcs := range p.kdcs {
		fmt.Fprintf(&digest, "%s = {\nkdc = %s\n}\n", realm, strings.Join(kdcs, "\nkdc = "))
	}
	digest.WriteString("[domain_realm]\n")
	for domain, realm := range p.domains {
		fmt.Fprintf(&digest, "%s = %s\n", domain, realm)
	}
	return config.NewFromString(digest.String())
}

// enctypes spells out a list of encryption types, such as "DEFAULT, -rc4".
func enctypes(list string) (names []string) {
	const aes = "aes256-cts-hmac-sha1-96 aes128-cts-hmac-sha1-96 aes256-cts-hmac-sha384-192 aes128-cts-hmac-sha256-128"
	families := map[string]string{"default": aes + " des3-cbc-sha1 arcfour-hmac", "aes": aes, "des3": "des3-cbc-sha1", "rc4": "arcfour-hmac"}
	for word := range strings.FieldsSeq(strings.ReplaceAll(strings.ToLower(list), ",", " ")) {
		name := strings.TrimLeft(word, "+-")
		for member := range strings.FieldsSeq(cmp.Or(families[name], name)) {
			names = slices.DeleteFunc(names, func(other string) bool { return other == member })
			if word[0] != '-' {
				names = append(names, member)
			}
		}
	}
	return names
}

// ticketCache returns where kinit puts tickets unless it is told otherwise.
func (p *profile) ticketCache() string {
	uid := strconv.Itoa(os.Getuid())
	usual, named := "/tmp/krb5cc_"+uid, p.defaults["default_ccache_name"]
	// Hadoop cannot read a keyring either, so its users keep a file in the usual place.
	if _, err := os.Stat(usual); err == nil && cacheKind(named) != "FILE" {
		return usual
	}
	return cmp.Or(strings.NewReplacer("%{uid}", uid, "%{euid}", uid, "%{USERID}", uid, "%{TEMP}", os.TempDir()).Replace(named), usual)
}

// cacheKind returns the type of a ticket cache or keytab, such as KEYRING.
func cacheKind(name string) string {
	if kind, _, typed := strings.Cut(name, ":"); typed && !strings.Contains(kind, "/") {
		return kind
	}
	return "FILE"
}
