# What the reader of chest X-ray reports knows. docs/reports.md gives the format.
#
# In a phrase, a|b is either word, (a) may be left out, and a* is any word that starts so.
# Hyphens and slashes count as spaces. Where phrases overlap, the longest wins.

findings:
  # Lungs
  opacity:
    organ: lungs
    family: airspace
    near: [fluid, pleural fluid, lesion, chronic lung]
    words:
      - opacit*|opacif*|haziness|radiopacit*|hazy|shadowing
      - (increased) density|densities
      - reticular|interstitial opacit*
      - white out
      - ground glass
      - air bronchogram*
    parts: [lung|lungs (fields|field|parenchyma)]
  consolidation: {organ: lungs, family: airspace, words: [consolidat*]}
  infiltrate: {organ: lungs, family: airspace, words: [infiltrat*]}
  airspace disease:
    organ: lungs
    family: airspace
    words: [airspace|alveolar|parenchymal disease|process|abnormalit*, air space disease|process]
  pneumonia: {organ: lungs, family: airspace, words: [pneumonia*|bronchopneumonia*|pneumonitis|pna]}
  infection: {organ: lungs, family: airspace, anywhere: true, words: [infection*|infectious]}
  aspiration: {organ: lungs, family: airspace, anywhere: true, words: [aspiration]}
  respiratory distress syndrome:
    {organ: lungs, family: airspace, words: [ards, respiratory distress syndrome]}
  lung haemorrhage:
    {organ: lungs, family: airspace, words: [pulmonary|alveolar|lung hemorrhage|haemorrhage|contusion*]}
  atelectasis:
    organ: lungs
    family: airspace
    words: [atelecta*|collaps*, volume loss, loss of volume]
  scarring: {organ: lungs, family: chronic lung, weight: 0.5, anywhere: true, words: [scar|scars|scarring|scarred]}
  fibrosis: {organ: lungs, family: chronic lung, words: [fibrosis|fibrotic|ipf|honeycomb*|fibronodular]}
  interstitial markings:
    organ: lungs
    family: chronic lung
    near: [fluid]
    words:
      - interstitial (lung|pulmonary) disease|pattern|abnormalit*|change|changes|process|thickening
      - reticulation*|reticulonodular|ild
      - reticular pattern|markings|changes
      - reticular|interstitial opacit*
      - chronic lung disease|changes
    parts: [markings|marking|interstitium|interstitial]
    states: [(slight*|mild*|minimal*) increas*, prominen*|coars*|accentuat*|thicken*|chronic]
  crowding: {organ: lungs, family: low volume, weight: 0.3, words: [crowding|crowded]}
  oedema:
    organ: lungs
    family: fluid
    words:
      - (pulmonary|interstitial|alveolar) edema|oedema
      - fluid|volume overload
      - kerley (b) lines
      - septal lines|thickening
    anywhere: true
  heart failure:
    {organ: heart, family: fluid, sided: false, words: [chf, heart|cardiac failure|decompensation, congestive (heart) failure]}
  vascular congestion:
    organ: lungs
    family: fluid
    words: [congest*|cephaliz*|cephalis*, venous hypertension, vascular redistribution, blood|venous diversion, venous pressure|pressures]
    parts: [vasculature|vascularity|vessels|vascular|vascularities, vascular markings]
    states: [(slight*|mild*|minimal*) increas*, prominen*|engorg*|indistinct*|disten*|enlarg*|plethor*]
  nodule: {organ: lungs, family: lesion, anywhere: true, words: [nodul*, coin lesion*]}
  mass:
    organ: lungs
    family: lesion
    anywhere: true
    words: [mass|masses|masslike|tumor*|tumour*]
  malignancy:
    organ: lungs
    family: lesion
    anywhere: true
    words: [malignan*|neoplas*|carcinoma*|cancer*|metasta*|lymphoma|lymphangitic]
  cavity: {organ: lungs, family: lesion, anywhere: true, words: [cavitat*|cavitary|abscess*, cavity lesion]}
  granuloma:
    organ: lungs
    family: granulomatous
    weight: 0.4
    words: [(calcified) granuloma|granulomas|granulomata, calcified (pulmonary|lung) nodule|nodules]
  granulomatous disease:
    {organ: lungs, family: granulomatous, weight: 0.4, words: [granulomatous|histoplasmosis|sarcoid*]}
  calcification:
    {organ: lungs, family: granulomatous, weight: 0.4, anywhere: true, words: [calcifi*]}
  tuberculosis: {organ: lungs, words: [tuberculo*|tb]}
  hyperinflation:
    organ: lungs
    family: obstructive
    weight: 0.7
    words:
      - hyperinflat*|hyperexpan*|overinflat*|overexpan*|hyperaerat*
      - hyper|over inflat*|expan*|aerat*
      - large|increased|high lung volume|volumes
      - air trapping
    parts: [lung volume|volumes]
    states: [increased|large|high]
  emphysema:
    organ: lungs
    family: obstructive
    words: [emphysema*|copd|bulla|bullae|bullous|bleb|blebs, obstructive (lung|pulmonary|airways|airway) disease]
  lucency: {organ: lungs, family: obstructive, weight: 0.5, anywhere: true, words: [lucenc*|hyperlucen*]}
  flattened diaphragm:
    organ: diaphragm
    family: obstructive
    weight: 0.4
    parts: [diaphragm*|hemidiaphragm*]
    states: [flat|flatten*]
  low lung volumes:
    organ: lungs
    family: low volume
    weight: 0.5
    words:
      - hypoinflat*|underinflat*|hypoventilat*|hypoexpan*|underexpan*|hypoaerat*
      - hypo|under inflat*|expan*
      - poor|shallow|suboptimal|limited|low|decreased|reduced inspirat*
      - low|diminished|decreased|reduced (lung) volume|volumes
      - small|lower lung volume|volumes
    parts: [(lung) volume|volumes]
    states: [low|diminished|decreased|reduced]
  bronchiectasis: {organ: lungs, family: airways, words: [bronchiecta*]}
  bronchial thickening:
    organ: lungs
    family: airways
    weight: 0.7
    words: [peribronchial|bronchial (wall) thickening|cuffing, bronchitis|bronchiolitis|cuffing, airway|airways disease]
  lung resection:
    {organ: lungs, family: surgery, weight: 0.7, words: [lobectom*|pneumonectom*|thoracotom*, wedge|lung resection*]}

  # Pleura
  pleural effusion:
    organ: pleura
    family: pleural fluid
    anywhere: true
    words:
      - (pleural) effusion|effusions
      - pleural fluid
      - fluid around the lung|lungs
      - fluid in|within the (minor|major|horizontal|pleural) fissure*|space*
      - hydrothorax|hemothorax|haemothorax|empyema|hydropneumothora*|hemopneumothora*
  blunted costophrenic angle:
    organ: pleura
    family: pleural fluid
    weight: 0.7
    words: [blunt|blunting|blunted]
    parts: [costophrenic]
  pneumothorax:
    organ: pleura
    weight: 1.5
    words: [pneumothora*|ptx|hydropneumothora*|hemopneumothora*, pleural air|gas]
  pleural thickening:
    organ: pleura
    family: pleural disease
    weight: 0.6
    words: [pleural (parenchymal) thickening, apical cap|caps|capping]
    parts: [pleura|pleural|fissure*|fissural|apical|biapical]
    states: [thicken*]
  pleural plaque: {organ: pleura, family: pleural disease, weight: 0.6, words: [pleural plaque*|calcification*, asbestos*]}

  # Heart and mediastinum
  cardiomegaly:
    organ: heart
    family: enlarged heart
    sided: false
    words: [cardiomegaly]
    parts:
      - heart|cardiac|cardiomediastinal (size|silhouette*|shadow|contour*)
      - cardio mediastinal
      - cardiothoracic ratio
      - ventricle|ventricular|atrium|atrial
    states: [enlarg*|large|borderline|prominen*|dilat*|increased|globular, borderline enlarg*, larger|bigger than normal]
  pericardial effusion:
    {organ: heart, family: enlarged heart, sided: false, words: [pericardial effusion*|fluid, tamponade]}
  wide mediastinum:
    organ: mediastinum
    sided: false
    parts: [mediastinum|mediastinal (contour*|silhouette*|width), paratracheal]
    states: [wide|widen*|enlarg*|prominen*|fullness]
  mediastinal shift:
    organ: mediastinum
    weight: 1.2
    parts: [mediastinum|mediastinal|trachea|tracheal|midline]
    states: [shift*|deviat*|displace*]
  pneumomediastinum: {organ: mediastinum, weight: 1.5, sided: false, words: [pneumomediastinum|pneumopericardium, mediastinal air|gas|emphysema]}
  lymphadenopathy:
    organ: mediastinum
    family: hila
    anywhere: true
    words: [lymphadenopath*|adenopath*]
    parts: [(lymph) node|nodes]
    states: [enlarg*|prominen*]
  hilar enlargement:
    organ: mediastinum
    family: hila
    parts: [hilum|hila|hilus|hilar (contour*)]
    states: [enlarg*|prominen*|fullness|full|bulky]
  enlarged pulmonary artery:
    organ: mediastinum
    family: hila
    words: [pulmonary (arterial|artery) hypertension]
    parts: [pulmonary artery|arteries|arterial|trunk]
    states: [enlarg*|prominen*|dilat*]
  tortuous aorta:
    organ: aorta
    family: aorta
    weight: 0.4
    sided: false
    words: [tortuous|tortuosity|unfolded|unfolding|uncoil*|ectatic|ectasia]
    parts: [aorta|aortic]
    states: [elongat*]
  aortic calcification:
    organ: aorta
    family: aorta
    weight: 0.4
    sided: false
    words: [atheroscl*|atheroma*|arteriosclero*, vascular|arterial calcif*]
    parts: [aorta|aortic|arch]
    states: [calcifi*]
  aortic aneurysm:
    organ: aorta
    family: aorta
    sided: false
    anywhere: true
    words: [aneurysm*|dissection]
    parts: [aorta|aortic]
    states: [dilat*|enlarg*|prominen*|widen*]
  hiatal hernia: {organ: abdomen, weight: 0.6, sided: false, words: [hiatal|hiatus|paraesophageal|diaphragmatic hernia*]}
  goitre: {organ: mediastinum, weight: 0.6, anywhere: true, words: [goiter|goitre], parts: [thyroid], states: [enlarg*]}

  # Diaphragm and abdomen
  elevated diaphragm:
    organ: diaphragm
    weight: 0.6
    words: [eventrat*]
    parts: [diaphragm*|hemidiaphragm*]
    states: [elevat*|raised|tent*]
  free air:
    organ: abdomen
    weight: 1.5
    anywhere: true
    words: [pneumoperitoneum, free (intraperitoneal|subdiaphragmatic|abdominal) air|gas, subdiaphragmatic|intraperitoneal air|gas]
  distended bowel:
    organ: abdomen
    weight: 0.6
    anywhere: true
    words: [ileus]
    parts: [bowel|stomach|gastric|colon|colonic|loops]
    states: [disten*|dilat*]

  # Bones and soft tissues
  fracture: {organ: bones, family: broken bone, anywhere: true, words: [fractur*|fx]}
  deformity:
    organ: bones
    family: broken bone
    weight: 0.6
    anywhere: true
    words: [deformit*|wedging|wedged, height loss, loss of (vertebral) (body) height, vertebral (body) compression*|collapse]
  dislocation: {organ: bones, anywhere: true, words: [dislocat*|sublux*]}
  bone lesion:
    {organ: bones, anywhere: true, words: [lytic|sclerotic|blastic|destructive|osseous|bony|bone lesion*|focus|foci]}
  degenerative change:
    organ: bones
    weight: 0.3
    anywhere: true
    words: [degenerat*|spondylosis|spondylotic|osteophyt*|arthrit*|osteoarthr*|arthropath*|spurring|spurs|djd]
  scoliosis:
    organ: bones
    family: curved spine
    weight: 0.4
    anywhere: true
    words: [scolio*|dextroscolio*|levoscolio*|kyphoscolio*|rotoscolio*|dextrocurv*|levocurv*|curvature]
  kyphosis: {organ: bones, family: curved spine, weight: 0.4, anywhere: true, words: [kyphosis, kyphotic curvature|deformity]}
  osteopenia: {organ: bones, weight: 0.4, anywhere: true, words: [osteopen*|osteoporo*|deminerali*]}
  pectus: {organ: bones, weight: 0.4, words: [pectus (excavatum|carinatum) (deformity)]}
  subcutaneous emphysema:
    {organ: soft tissues, anywhere: true, words: [subcutaneous|surgical emphysema|air|gas, soft tissue emphysema|gas|air, chest wall emphysema|gas|air]}
  foreign body: {organ: soft tissues, anywhere: true, words: [foreign body|bodies|object*, bullet*|shrapnel|ballistic]}
  mastectomy: {organ: soft tissues, family: surgery, weight: 0.5, words: [mastectom*]}
  breast implant: {organ: soft tissues, weight: 0.4, words: [breast implant*|prosthes*]}

  # Lines, tubes and devices
  endotracheal tube:
    {organ: devices, family: airway tube, words: [endotracheal|et|breathing (tube), ett|intubat*|extubat*]}
  tracheostomy: {organ: devices, family: airway tube, words: [tracheostom*|tracheotom*|trach (tube|cannula)]}
  gastric tube:
    organ: devices
    words:
      - nasogastric|orogastric|nasoenteric|enteric|ng|og|dobhoff|dobbhoff|dobhof (feeding|drainage) (tube|tubes|catheter)
      - feeding|gastric|esophageal|oesophageal|transesophageal|gastrostomy|peg (drainage) tube|tubes|catheter
      - ngt|ogt
  central line:
    organ: devices
    family: line
    words:
      - central (venous) (access) line|lines|catheter*
      - (internal) jugular|ij|subclavian (approach) (central) (venous|vein) line|lines|catheter*|sheath|introducer|cvc
      - cvc|cvl|cordis|hickman
      - venous line|catheter*|sheath
  peripherally inserted line:
    {organ: devices, family: line, words: [picc|pic (line|catheter), peripherally inserted (central) (venous) catheter|line]}
  port: {organ: devices, family: line, anywhere: true, words: [port a cath, portacath|mediport|port|powerport (catheter)]}
  dialysis catheter:
    {organ: devices, family: line, words: [dialysis|hemodialysis|haemodialysis|tunneled|tunnelled catheter*|line, permacath|permcath]}
  pulmonary artery catheter:
    {organ: devices, family: line, words: [swan (ganz) (catheter), pulmonary artery|arterial catheter|line, pa catheter]}
  catheter: {organ: devices, family: line, anywhere: true, general: true, words: [catheter|catheters, line tip]}
  chest tube:
    organ: devices
    words:
      - chest|thoracostomy|pleural|mediastinal|intercostal tube|tubes|drain|drains
      - pigtail|pleurx (pleural) (drainage) (catheter*|drain*)
      - pleural (drainage) catheter*
      - drain|drains
  pacemaker:
    organ: devices
    words:
      - pacemaker*|pacer*|defibrillator*|aicd|icd|cardioverter|pacing
      - pulse|cardiac generator
      - cardiac (conduction) device
  cardiac assist device:
    {organ: devices, sided: false, words: [lvad|impella|iabp|ecmo, assist device, (intra) (aortic) balloon pump]}
  lines and tubes:
    organ: devices
    family: line
    general: true
    words:
      - support|supporting|monitoring (and) (support|monitoring) device*|line|lines|apparatus|tubes|equipment
      - lines|tubes and lines|tubes
  sternotomy:
    {organ: devices, family: heart surgery, weight: 0.5, sided: false, words: [sternotom*|poststernotomy (wire*), sternal (closure) wire*|suture*]}
  bypass graft:
    {organ: devices, family: heart surgery, weight: 0.5, sided: false, words: [cabg, bypass (graft*|surgery), cardiac surgery]}
  valve prosthesis:
    organ: devices
    family: heart surgery
    weight: 0.6
    sided: false
    words: [valve|valvular replacement*|prosthes*|repair, prosthetic|artificial|mechanical (aortic|mitral|cardiac|heart) valve*, tavr|avr|mvr|annuloplasty]
  surgical clips:
    {organ: devices, family: surgery, weight: 0.4, anywhere: true, words: [clip|clips|staple|staples|suture|sutures]}
  surgical change:
    {organ: devices, family: surgery, weight: 0.4, anywhere: true, general: true, words: [postsurgical|postoperative change*, post surgical|operative change*]}
  stent: {organ: devices, weight: 0.6, anywhere: true, words: [stent|stents|stenting|endograft]}
  orthopaedic hardware:
    organ: devices
    weight: 0.4
    anywhere: true
    words:
      - arthroplast*|vertebroplast*|kyphoplast*|fusion|fixation|orif|screw|screws
      - spinal|spine|cervical|orthopedic|orthopaedic|surgical|metallic hardware
  other device:
    {organ: devices, weight: 0.5, anywhere: true, words: [stimulator*|neurostimulator*|shunt, loop recorder, ivc filter]}

  # Statements about the whole chest, or a part of it
  acute abnormality:
    organ: chest
    vague: true
    anywhere: true
    words:
      - acute|active (cardiopulmonary|cardiothoracic|intrathoracic|pulmonary|thoracic|chest|radiographic|cardiac) (or) (pulmonary) abnormalit*|process*|disease|finding*|pathology|injury
      - cardiopulmonary|intrathoracic abnormalit*|process*|disease|finding*|pathology
      - abnormality|abnormalities
    parts: [chest (radiograph*|x|xray|film|exam*), exam|examination|study|radiograph|radiographs]
  bone abnormality:
    organ: bones
    vague: true
    anywhere: true
    words: [(acute) osseous|bony|bone|skeletal abnormalit*|finding*|injur*]
    parts: [bones|osseous|bony|skeletal|skeleton|ribs]

# Words that deny, doubt or set aside a finding. `before` reaches to the right, `after` to the left.
cues:
  normal:
    - normal|normally|unremarkable|clear|intact|sharp|wnl|midline|negative
    - within (the) normal limits|range
    - within (the) limits|range of normal
    - otherwise (grossly) clear|normal|unremarkable
    - not remarkable
    - normal (lung) lucency|density|opacity (and) (density|lucency)
    - upper|top|high (limit|limits|range) (of) normal
    - well expanded|aerated|inflated|defined
  abnormal: [abnormal]
  denied before:
    - no|not|without|nor|neither|never|non
    - w o
    - isn|aren|doesn|don|wasn t
    - rules|ruling out
    - excluding|against
    - pertinent|relevant negative|negatives
    - negative|neg for
    - free|clear|absence|lack|resolution|removal|clearing of
    - no|without (definite|convincing|radiographic|clear|obvious) evidence|sign|signs|finding|findings of|for
    - rather than
  denied after:
    - is|are|was|were|been (also) not (clearly|definitely|well) seen|identified|present|visualized|visualised|visible|appreciated|demonstrated|evident|noted|detected|apparent|observed|suspected
    - not|longer (clearly|definitely) seen|identified|present|visualized|visualised|visible|appreciated|demonstrated|evident|detected|apparent|observed
    - no longer (clearly) seen|identified|present|visualized|visible|evident|apparent|appreciated
    - is|are|been|was ruled out
    - is|are|was excluded
    - n a
    - absent|resolved|cleared|removed|none|unlikely|discontinued|extubated|extubation|removal
    - may not be seen|visible|demonstrated|evident|apparent
  probable before:
    - likely|probable|probably|presumed|presumably|favor*|favour*|suggest*|indicat*|reflect*|represent*
    - consistent|compatible|keeping with
    - c w
    - due|related|secondary to
  possible before:
    - may|might|could|can|possible|possibly|possibility|perhaps|question*|equivocal|potential|potentially|differential|suspicio*|suspect|concern*|worrisome|versus|vs
    - cannot|not|t (entirely|completely|definitely) exclude
    - difficult to exclude
    - cannot|not|t rule out
    - less likely
    - which would|could|might|may suggest|indicate
  possible after:
    - cannot|not|t (be) (entirely|completely|definitely|definitively|fully) (be) excluded
    - cannot|not|t (be) (entirely|completely) ruled out
    - is|are (also) possible|suspected|questioned|likely
    - be considered|present
    - difficult to exclude
    - versus|vs
  aside:
    - if|should|recommend*|correlat*|consider|whether|advise*
    - evaluate|assess|evaluation|assessment|monitor|check|look|screening|sensitive|sensitivity|insensitive for|of
    - to exclude|evaluate|assess|confirm|ensure|document|monitor|detect|determine|rule
    - rule out
    - r o
    - follow up
    - followup
    - risk of|for
    - does|do not exclude
    - watch for
    - can|may miss
    - retract*|withdraw*|advance|reposition|resite
    - pull back
  history: [history|hx of, h o]
  # These end the reach of the cues above.
  turn:
    - but|however|although|though|except|otherwise|while|whereas|which|besides|despite|yet
    - after|following|post|shows|demonstrates|reveals
    - s p
    - aside|apart from
    - other than
    - there is|are|has|have|remains|remain
  # These part one finding's details from the next one's.
  link: [and|with|or|plus|including|causing|also, as well as, along|associated with]
  alternative: [or|nor]
  # These start a statement, so a denial does not reach past a comma or `and` before them.
  opening: [the|a|an|some|this|these|chronic|old|known]
  # Longer phrases in which a shorter one means nothing.
  idle:
    - side port|hole
    - soft tissue|tissues (density|densities)
    - bone|bony|mineral density
    - mass effect
    - air fluid
    - not only
    - l 1|2|3|4|5|spine
    - previously (a) large|small|moderate|mild|severe
    - not (yet|completely|fully|entirely) (been) resolved|cleared|removed
    - non specific|displaced|calcified
    - lower|upper|mid (thoracic|lumbar|cervical) spine
    - joint effusion*
    - nipple shadow*
    - blunt trauma
    - pulmonary vein*

side:
  left: [left|l|lt|lingula|lingular|lul|lll|retrocardiac|leftward]
  right: [right|r|rt|rul|rml|rll|rightward, middle lobe]
  both: [bilateral|bilaterally|both|bibasilar|bibasal|biapical|bases|apices, b l]
  more left: [left (slightly|much) greater|larger|worse|more than (the) right, greater|larger|worse|more on the left (than) (the) (right)]
  more right: [right (slightly|much) greater|larger|worse|more than (the) left, greater|larger|worse|more on the right (than) (the) (left)]

zone:
  upper: [upper|apex|apical|apices|biapical|suprahilar|lul|rul]
  middle: [mid|middle|midlung|lingula|lingular|rml|perihilar|hilar|hilum, middle lobe]
  lower: [lower|base|bases|basal|basilar|bibasilar|bibasal|retrocardiac|infrahilar|lll|rll]
  rib: [rib|ribs]
  clavicle: [clavicle|clavicles|clavicular]
  shoulder: [shoulder|shoulders|humerus|humeral|scapula|glenohumeral|acromioclavicular]
  spine: [spine|spinal|vertebra*]
  sternum: [sternum]

# Where a line or tube ends.
tip:
  vena cava: [svc|cavoatrial|atriocaval, vena cava, cavo|caval atrial]
  atrium: [right atrium, ra]
  ventricle: [right ventricle, rv]
  vein: [brachiocephalic|innominate|axillary|axilla|azygos|neck, in|into the (left|right) (internal) jugular|subclavian vein]
  pulmonary artery: [pulmonary artery|outflow]
  trachea: [above (the) (level) (of) (the) carina, from the carina, trachea]
  carina: [at the (level) (of) (the) carina]
  airway: [bronchus|mainstem|lobe, main stem, below|beyond the carina]
  oesophagus: [esophagus|oesophagus, gastroesophageal|ge junction, not reach the stomach, above the diaphragm]
  stomach: [stomach|fundus|antrum, below|beneath the (left) diaphragm|hemidiaphragm]
  bowel: [duodenum|jejunum|postpyloric, post pyloric]

severity:
  mild: [mild|mildly|slight|slightly|minimal|minimally|small|tiny|trace|subtle|faint|borderline|minor, borderline enlarg*]
  moderate: [moderate|moderately|medium]
  severe: [severe|severely|marked|markedly|large|extensive|massive|massively|advanced|substantial|substantially|tension|widespread]

comparison:
  unchanged:
    - unchanged|stable|similar|persist*|again|redemonstrat*|constant|continued
    - no|without|little|not (significant|significantly|appreciable|substantial|substantially|relevant) (interval) change|changes|changed
    - re demonstrat*
    - no (significant) (interval) improvement|increase|decrease|worsening|progression in|of
    - not (significantly) improved|increased|decreased|worsened|progressed
    - no larger|smaller
  worse:
    - (slight*|mild*|minimal*|marked*|substantial*) (interval) worse|worsen*|increas*|progress*|larger|enlarging
  better:
    - (slight*|mild*|minimal*|marked*|substantial*) (interval) improv*|decreas*|smaller|resolving
    - partial|partially|nearly|near|almost|incomplete (complete|completely) resol*|clear*
  new: [new|newly|developed|developing, interval development|placement|insertion, been placed|inserted]
  gone: [resolved|cleared|removed|discontinued|extubated|extubation, resolution|removal|clearing of, no longer (clearly) seen|identified|present|visualized|visible|evident|apparent|appreciated]

headings:
  findings: [finding|findings|report|description|observations|observation|results, radiographic|imaging|key|additional|other findings]
  impression: [impression|impressions|conclusion|conclusions|summary|opinion|assessment|interpretation|diagnosis, overall|final impression|assessment]
  history:
    - (clinical|patient|medical|relevant) history|indication|indications
    - clinical information|details|context|question|presentation|data|diagnosis
    - reason for (the) exam|examination|study
    - chief complaint
    - symptoms|hx
  other:
    - comparison|comparisons|technique|exam|examination|study|procedure|view|views|modality|date|name|age|sex|gender|radiologist|signature
    - patient (information|details|name|id)
  advice:
    - (clinical|suggested|further) recommendation|recommendations|management|plan
    - disclaimer|limitation|limitations|notification|suggestions
    - next steps
    - follow up

# What the sub-score of terminology counts, by the finding that it stands for.
lay:
  cardiomegaly: [big heart]
  pleural effusion: [water on|around the lung|lungs]
  fracture: [broken|cracked rib|ribs|bone|bones]
  nodule: [spot on|in the lung]
  opacity: [white|cloudy patch|patches|stuff]
  pneumothorax: [punctured|popped lung]

# A report with words of the first kind, and none of the second, is about something else.
elsewhere:
  - brain|cerebral|intracranial|skull|sinus|sinuses|orbit*|mandib*|dental|head
  - knee|patell*|femur|femoral|tibia*|fibula*|ankle|foot|toe|metatars*|hip|pelvis|pelvic|menisc*|joint
  - wrist|hand|finger|thumb|elbow|radius|radial|ulna*|metacarp*|scaphoid|lumbar|sacr*|cervical|shoulder
  - liver|hepatic|kidney*|renal|spleen|pancrea*|gallbladder|appendi*|bladder|uter*|ovar*|prostat*|bowel|abdomen|abdominal
  - breast|breasts|mammogra*|thyroid|carotid
chest:
  - chest|thorax|thoracic|lung|lungs|pulmonary|pleura*|heart|cardiac|cardio*|mediastin*|rib|ribs|diaphragm*|hemidiaphragm*|lobe|hilar|svc|carina

# Some languages spell findings as English does. A report with more words of the first kind than of
# the second is in one of those.
foreign:
  - kein|keine|keinen|kleiner|der|die|das|und|mit|ohne|nicht|rechts|links|im|ist|bei|nachweis
  - pas|sans|aucun|aucune|le|la|les|du|des|de|est|une|avec|droit|droite|gauche|dans
  - sin|con|el|los|las|del|se|derecho|derecha|izquierdo|izquierda|y|hay
  - senza|nessun|nessuno|della|di|il|destro|destra|sinistro|sinistra|sem|direito|esquerdo|com|em
  - geen|het|een|van|zonder|ingen|och|og|ikke|inga|utan|uten|uden
english:
  - the|is|are|of|and|or|with|without|there|in|to|no|not|left|right|seen
